"""PyTorch's own samples of its operators (`op_db`), on "vk" beside the CPU. Run it with scripts/torch-operators."""

import argparse
import faulthandler
import functools
import itertools
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from random import Random

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import vkgemm.torch

ENTRIES = {entry.full_name: entry for entry in op_db}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "int64": torch.int64}
# Of an element, plus as much of the result's largest. In float16 the CPU rounds between steps at other places.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# Their values are random or unset, so only their shapes and dtypes are compared.
UNSET = re.compile(
    r"(new_)?empty|rand|normal|uniform|bernoulli|multinomial|exponential|cauchy|geometric|log_normal|resize_"
    r"|.*dropout|.*rrelu|.*fractional_max_pool|.*_lowrank"
)
OTHER_FORM_SAMPLES = 2
REFUSED = re.compile("sparse|Sparse|quantized")


class CpuError(Exception):
    """The CPU raised on a call, which therefore has no oracle."""


@dataclass
class Outcome:
    """What became of an entry: native, fallback, refused, no samples, cpu error or FAILED."""

    verdict: str = ""
    detail: str = ""
    compared: int = 0  # calls that both sides ran
    cpu_errors: list[str] = field(default_factory=list)  # one for each call that the CPU could not run


def one_line(error):
    return " ".join(repr(error).split())[:300]


def with_storage_changed(tensor, change):
    """The same view of all the storage, since some operators look outside a view."""
    whole = change(torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()))
    view = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return (view.conj() if tensor.is_conj() else view).requires_grad_(tensor.requires_grad)


def on_device(value):
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return "vk"
    return with_storage_changed(value, lambda whole: whole.to("vk")) if isinstance(value, torch.Tensor) else value


def halved(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return with_storage_changed(value, lambda whole: whole / 2) if is_float else value


def check_close(found, expected, compares_values):
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"{ours} is not {theirs}"
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"{ours.shape, ours.dtype}, not {theirs.shape}"
        if compares_values:
            share = TOLERANCES.get(theirs.dtype, 1e-4 * (theirs.is_floating_point() or theirs.is_complex()))
            peak = theirs.detach().abs().double().nan_to_num(0, 0, 0).max().item() if share and theirs.numel() else 0
            torch.testing.assert_close(ours.cpu(), theirs, rtol=share, atol=share * max(peak, 0.1), equal_nan=True)


def gradients(result, inputs):
    outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
    wanted = [each for each in tree_leaves(inputs) if isinstance(each, torch.Tensor) and each.requires_grad]
    weights = [torch.arange(each.numel()).view(each.shape).cos().to(each.device, each.dtype) for each in outputs]
    return torch.autograd.grad(outputs, wanted, weights, allow_unused=True) if outputs and wanted else ()


def samples_of(entry, dtype, most):
    torch.manual_seed(0)
    has_gradients = (
        dtype == torch.float32 and entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    )
    every = [((s.input, *s.args), s.kwargs) for s in entry.sample_inputs("cpu", dtype, requires_grad=has_gradients)]
    dense = [
        each for each in every if all(getattr(t, "layout", torch.strided) == torch.strided for t in tree_leaves(each))
    ]
    return Random(entry.full_name).sample(dense, min(most, len(dense)))


def in_float64(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def main_results(entry, result):
    """PyTorch's own devices differ in what a norm saves for its backward pass, and in which tie `topk` takes."""
    is_norm = re.search("(batch|layer)_norm", entry.name) and isinstance(result, tuple)
    return result[0] if is_norm or (entry.name == "topk" and not result[0].is_floating_point()) else result


def with_gradients(entry, args, kwargs):
    result = entry.op(*args, **kwargs)
    return main_results(entry, result), gradients(result, (args, kwargs))


@torch.no_grad()
def in_place(entry, args, kwargs):
    target = args[0].clone()
    entry.inplace_variant(target, *args[1:], **kwargs)
    assert entry.name != "addbmm" or target.shape == args[0].shape, "only the CPU's addbmm grows its target"
    return target


@torch.no_grad()
def into_out(entry, args, kwargs):
    """Each `out` is every other element of a larger tensor."""
    result = entry.op(*args, **kwargs)
    out = tree_map(lambda x: x.new_zeros((*x.shape, 2))[..., 1], result)
    entry.op(*args, **kwargs, out=out)
    return main_results(entry, result if tree_leaves(out)[0].is_cpu else out)  # the CPU's avg_pool3d ignores strides


def other_forms(entry):
    if entry.inplace_variant is not None:
        yield in_place
    # For the first, the CPU and the others want different dtypes in `out`.
    # On one axis, the other two leave `out` unwritten on any device.
    if entry.supports_out and entry.name not in ("_native_batch_norm_legit", "fft.ihfft2", "fft.ihfftn"):
        yield into_out


def check_sample(form, entry, given, compares_values):
    """Where the CPU's own rounding is what differs, its result in float64 decides."""
    args, kwargs = tree_map(on_device, given)
    if entry.name == "tensor_split" and isinstance(args[1], torch.Tensor):  # PyTorch wants it on the CPU
        args = (args[0], given[0][1], *args[2:])
    try:
        expected = tree_leaves(form(entry, *given))
    except Exception as error:
        raise CpuError(f"{form.__name__}: {one_line(error)}") from error
    found = form(entry, args, kwargs)
    try:
        check_close(found, expected, compares_values)
    except AssertionError as error:
        try:
            exact = zip(tree_leaves(form(entry, *tree_map(in_float64, given))), expected, strict=True)
            check_close(found, [a.to(b.dtype) if torch.is_tensor(a) else a for a, b in exact], compares_values)
        except Exception:
            raise error from None


def run_entry(name, dtype, most_samples):
    """Raises if a value is wrong. "native" means that no call and no gradient fell back, in the plain form."""
    entry, before, outcome = ENTRIES[name], vkgemm.torch.fallbacks(), Outcome()
    samples = samples_of(entry, dtype, most_samples)
    if not samples:
        return Outcome("no samples", "PyTorch has no dense sample for the CPU")

    def check(form, given):
        is_random = UNSET.match(name) or given[1].get("dropout_p") or "multi_head" in name
        again = tree_map(halved, given)  # which takes the shortcuts that the first call leaves
        for each in (given, again):
            try:
                check_sample(form, entry, each, not is_random)
                outcome.compared += 1
            except CpuError as error:
                outcome.cpu_errors.append(str(error))

    try:
        for given in samples:
            check(with_gradients, given)
        fell_back = vkgemm.torch.fallbacks() - before
        outcome.verdict = "cpu error" if not outcome.compared else "fallback" if fell_back else "native"
        for form, given in itertools.product(other_forms(entry), samples[:OTHER_FORM_SAMPLES]):
            check(form, given)
        outcome.detail = ", ".join(vkgemm.torch.fallbacks() - before)
    except NotImplementedError as error:
        if not REFUSED.search(str(error)):
            raise
        outcome.verdict, outcome.detail = "refused", one_line(error)
    return outcome


def names_for(dtype):
    return [name for name, entry in ENTRIES.items() if dtype in entry.supported_dtypes("cpu")]


def _outcome(dtype, most_samples, name):
    try:
        return run_entry(name, dtype, most_samples)
    except Exception as error:
        return Outcome("FAILED", one_line(error))


def _start_worker():
    faulthandler.enable()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def main():
    parser = argparse.ArgumentParser(prog="scripts/torch-operators", description=__doc__)
    parser.add_argument("--dtype", action="append", choices=DTYPES, help="only this one; may be repeated")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the entries whose names match")
    parser.add_argument("--samples", type=int, default=6, help="the most of each entry, drawn with a fixed seed")
    options, failed = parser.parse_args(), 0
    with ProcessPoolExecutor(2, get_context("spawn"), _start_worker) as pool:
        for dtype in options.dtype or DTYPES:
            names, counts = [name for name in names_for(DTYPES[dtype]) if re.search(options.match, name)], Counter()
            run, calls = functools.partial(_outcome, DTYPES[dtype], options.samples), Counter()
            for name, outcome in zip(names, pool.map(run, names), strict=True):
                counts[outcome.verdict] += 1
                calls.update({"compared": outcome.compared, "cpu error": len(outcome.cpu_errors)})
                print(f"{dtype} {name}: {outcome.verdict} {outcome.detail}", flush=True)
                for error, count in Counter(outcome.cpu_errors).items():
                    print(f"    the CPU raised on {count} calls, {error}", flush=True)
            print(f"{dtype}, {len(names)} entries: {dict(counts)}; their calls: {dict(calls)}")
            failed += counts["FAILED"]
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
