"""The `forward` of a loaded base model. A plain call is one submission, and any other goes the model's own way."""

import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

import vkgemm as vg
from vkgemm._backend import warn
from vkgemm.torch._compat import has_modes
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.torch._device.faults import flag_any
from vkgemm.torch._device.tensors import as_array, is_ours
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.transformers._generation.runner import Runner
from vkgemm.transformers._generation.slot_steps import SlotSteps, first_of
from vkgemm.transformers._generation.step_inputs import Inputs, inputs_in, layout_of, lead_of, tensors_of, uses_cache
from vkgemm.transformers._state.cache import adopt, adopt_kv_layers, lay_out, new_cache
from vkgemm.transformers._state.layer import StateLayer
from vkgemm.transformers._state.recorded import RecordedCache
from vkgemm.transformers._state.store import DEFAULT_FORMAT, Store

NOT_FINITE = (
    "the model's activations are NaN or infinite. If they passed float16's 65,504, load it with "
    'kv_format="bf16" and no float16 dtype. Otherwise its weights are damaged'
)


class Forward:
    """`wrapped` is a `forward` that the instance had already, such as accelerate's."""

    def __init__(self, base: PreTrainedModel, kv_format: str, wrapped: Callable[..., object] | None = None) -> None:
        self._base = weakref.ref(base)  # a cycle would keep the weights on the device
        self._kv_format, self._wrapped = kv_format, wrapped
        self._steps: SlotSteps | None = None
        self._has_warned = False
        self._keeps_own_state = False  # in its layers' attributes, which each new try at recording would advance
        self._unchanged_for: int | None = None  # a thread
        self._hidden_for: dict[int, list[Tensor]] = {}  # by thread

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._base(), self._kv_format, self._wrapped)

    def __call__(self, *args: object, **kwargs: object) -> object:
        base = cast(PreTrainedModel, self._base())
        if torch.compiler.is_compiling():
            if self._kv_format.lower() != DEFAULT_FORMAT and kwargs.get("cache") is not None:
                raise ValueError(f"a compiled model cannot keep its cache in kv_format={self._kv_format!r}")
            return self._own_way(base, *args, **kwargs)
        if isinstance(kwargs.get("cache"), RecordedCache):  # the model round this one is being recorded
            return self._own_way(base, *args, **kwargs)
        return self._run(base, args, kwargs)

    def runner(self) -> Runner:
        """The runner for the model as it is now."""
        return self._current_steps(cast(PreTrainedModel, self._base())).runner

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For a loop in which none but a library's code runs. Its steps are spared the comparison of the model."""
        is_nested = self._unchanged_for == threading.get_ident()
        try:
            self._unchanged_for = None if self.runner().obstacle else threading.get_ident()
            yield
        finally:
            self._unchanged_for = self._unchanged_for if is_nested else None

    @contextmanager
    def keeping_hidden(self, states: list[Tensor]) -> Iterator[None]:
        """The list gains the last hidden states of this thread's recorded steps. Any other step empties it."""
        try:
            self._hidden_for[threading.get_ident()] = states
            yield
        finally:
            self._hidden_for.pop(threading.get_ident(), None)

    def take_back(self, layers: dict[int, StateLayer], count: int) -> None:
        """Drops the last tokens of the tentative step that these layers have just taken."""
        assert self._steps
        self._steps.take_back(layers, count)

    def _current_steps(self, base: PreTrainedModel) -> SlotSteps:
        if self._steps and self._unchanged_for == threading.get_ident():
            return self._steps
        if not (self._steps and self._steps.runner.snapshot.is_current(base)):
            self._steps = None  # first, to free its graphs
            self._steps = SlotSteps(Runner(base, self._kv_format), base.dtype)
            self.explain(base, self._steps.runner.obstacle)
        return self._steps

    def explain(self, base: PreTrainedModel, obstacle: str | None) -> None:
        if obstacle:
            message = f"{type(base).__name__} runs an operator at a time, which is slow: {obstacle}"
            logging.getLogger("vkgemm").info("%s", message)
            if not (self._has_warned or base.training):
                self._has_warned = True
                warn(f"vkgemm: {message}")

    @with_torch_errors
    def _run(self, base: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        given = {"input_ids": args[0], **kwargs} if len(args) == 1 else kwargs
        if isinstance(store := given.get("cache"), Store):
            output = self._on_store(tensors_of(given), store)
        else:
            inputs = inputs_in(base, given) if len(args) < 2 and not self._keeps_own_state else None
            output = self._replayed(base, inputs, given) if inputs else None
        if (kept := self._hidden_for.get(threading.get_ident())) is not None:
            if output is None:
                kept.clear()
            else:
                kept.append(cast(Mapping[str, Tensor], output)["last_hidden_state"])
        return self._unrecorded(base, args, kwargs) if output is None else output

    def _unrecorded(self, base: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if self._kv_format.lower() != DEFAULT_FORMAT:
            args, kwargs = (), self._with_format(base, by_name(base, args, kwargs))
        output = self._own_way(base, *args, **kwargs)
        hidden = cast(tuple[object, ...], output)[0]
        has_cache = kwargs.get("cache") is not None and not torch.is_grad_enabled() and not has_modes()
        if has_cache and is_ours(hidden) and hidden.ndim == 3 and hidden.numel():
            run_cached(_check_finite, hidden[:, -1:])  # padding on the left may hold anything
        return output

    def _own_way(self, base: PreTrainedModel, *args: object, **kwargs: object) -> object:
        return self._wrapped(*args, **kwargs) if self._wrapped else type(base).forward(base, *args, **kwargs)

    def _on_store(self, inputs: Inputs, store: Store) -> object:
        """For a caller that keeps its own graphs, and has just asked for the runner."""
        assert self._steps
        runner = self._steps.runner
        if not (runner.obstacle or runner.has_recorded(layout_of(inputs))):
            try:  # the caller's next run is captured, and joins no weights
                store.is_rehearsal = True
                runner.step(inputs, store)
            finally:
                store.is_rehearsal = False
        hidden = runner.step(inputs, store)
        return runner.output_type(last_hidden_state=hidden)

    def _replayed(self, base: PreTrainedModel, inputs: Inputs, given: Mapping[str, object]) -> object:
        """None if the model must go its own way."""
        cache = new_cache(base) if given.get("cache") is None else given["cache"]
        lay_out(cache, base)
        steps, kind, given_layers = self._current_steps(base), frozenset(inputs), list(getattr(cache, "layers", ()))
        if steps.runner.obstacle or kind in steps.refused or not (layers := adopt(cache)):
            return None
        batch, count = lead_of(inputs).shape[:2]
        first, mask = first_of(layers), cast(Tensor | None, given.get("attention_mask"))
        # Reading the mask waits for the GPU, which a batch that is known to be padded is spared.
        is_padded = count == 1 and first.lease and first.lease.slots.is_masked
        if mask is not None and not is_padded and mask.all():
            mask = None
        if mask is not None and mask.shape != (batch, first.token_count() + count):
            return None
        try:
            hidden = steps.run(inputs, mask, layers)
        except vg.UnsupportedError as error:
            cast(Cache, cache).layers[:] = given_layers  # so that this call goes as all later ones will
            self._keeps_own_state = not steps.runner.snapshot.is_current(base)
            if "input_ids" in inputs:
                steps.runner.refusal = str(error)
            steps.refused.add(kind)
            self.explain(base, str(error))
            return None
        run_cached(_check_finite, hidden)
        return steps.runner.output_type(last_hidden_state=hidden, cache=cache)

    def _with_format(self, base: PreTrainedModel, given: dict[str, object]) -> dict[str, object]:
        """The arguments, with a cache that keeps its keys and values in the format that the user asked for."""
        cache = given.get("cache")
        if cache is None and (not uses_cache(base, given) or base.training):
            return given
        cache = new_cache(base) if cache is None else cache
        if not (layers := adopt_kv_layers(cache)):
            kind = (
                "one that is offloaded, or was filled elsewhere"
                if type(cache) is type(new_cache(base))
                else type(cache).__name__
            )
            raise ValueError(f"kv_format={self._kv_format!r} needs the model's own DynamicCache, not {kind}")
        formats = dict(zip(map(id, cast(Cache, cache).layers), self._current_steps(base).runner.formats, strict=False))
        for layer in layers:
            layer.format = formats.get(id(layer), self._kv_format)
        return given | {"cache": cache}


def forward_of(model: PreTrainedModel) -> Forward | None:
    """The first of ours that a call of the model comes to."""
    return next((found for each in model.modules() if isinstance(found := vars(each).get("forward"), Forward)), None)


def by_name(base: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    names = list(inspect.signature(type(base).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False), **kwargs)


def _check_finite(hidden: Tensor) -> None:
    """The last norm spreads a NaN along its row, so one element tells."""
    flag_any(as_array(hidden)[:, :, 0], lambda each: ~vg.isfinite(each), (FloatingPointError, NOT_FINITE))
