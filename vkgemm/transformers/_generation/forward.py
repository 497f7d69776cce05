"""The `forward` of a loaded base model. A plain call is one submission, and any other goes the model's own way."""

import inspect
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

import vkgemm as vg
from vkgemm._backend import warn
from vkgemm.torch._compat import NAME, has_function_modes, has_modes, is_transformed
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.torch._device.faults import flag_any
from vkgemm.torch._device.tensors import DTYPES, as_array, is_ours
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.transformers._generation.runner import Runner
from vkgemm.transformers._generation.slot_steps import SlotSteps, first_of
from vkgemm.transformers._state.cache import adopt, adopt_kv_layers, new_cache
from vkgemm.transformers._state.recurrent_layer import RecurrentLayer
from vkgemm.transformers._state.store import DEFAULT_FORMAT, Store

NOT_FINITE = (
    "the model's activations are NaN or infinite. If they passed float16's 65,504, load it with "
    'kv_format="bf16" and no float16 dtype. Otherwise its weights are damaged'
)
_UNDERSTOOD = {"input_ids", "position_ids", "attention_mask", "cache", "use_cache", "return_dict"}
_UNDERSTOOD |= {"logits_to_keep"}  # a hint that some heads hand down. They slice the result themselves too


def install_forward(model: PreTrainedModel, kv_format: str) -> None:
    """Gives a model's base our `forward`. It refuses a `kv_format` that the model has no use for."""
    asks_format = kv_format.lower() != DEFAULT_FORMAT
    if asks_format and (model.config.is_encoder_decoder or not adopt_kv_layers(new_cache(model))):
        raise ValueError(f"kv_format={kv_format!r} needs a decoder with a cache of keys and values, which this lacks")
    if not model.config.is_encoder_decoder:
        base = cast(PreTrainedModel, model.base_model)
        vars(base)["forward"] = Forward(base, kv_format, vars(base).get("forward"))


class Forward:
    """`wrapped` is a `forward` that the instance had already, such as accelerate's."""

    def __init__(self, base: PreTrainedModel, kv_format: str, wrapped: Callable[..., object] | None = None) -> None:
        self._base = weakref.ref(base)  # a cycle would keep the weights on the device
        self._kv_format, self._wrapped = kv_format, wrapped
        self._steps: SlotSteps | None = None
        self._has_warned = False

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._base(), self._kv_format, self._wrapped)

    def __call__(self, *args: object, **kwargs: object) -> object:
        base = cast(PreTrainedModel, self._base())
        if torch.compiler.is_compiling():
            if self._kv_format.lower() != DEFAULT_FORMAT and kwargs.get("cache") is not None:
                raise ValueError(f"a compiled model cannot keep its cache in kv_format={self._kv_format!r}")
            return self._own_way(base, *args, **kwargs)
        return self._run(base, args, kwargs)

    def runner(self) -> Runner:
        """The runner for the model as it is now."""
        return self._current_steps(cast(PreTrainedModel, self._base())).runner

    def _current_steps(self, base: PreTrainedModel) -> SlotSteps:
        if not (self._steps and self._steps.runner.snapshot.is_current(base)):
            self._steps = None  # first, to free its graphs
            self._steps = SlotSteps(Runner(base, self._kv_format), base.dtype)
            self._explain(base, self._steps.runner.obstacle)
        return self._steps

    def _explain(self, base: PreTrainedModel, obstacle: str | None) -> None:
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
            return self._on_store(cast(Tensor, given["input_ids"]), cast(Tensor, given["position_ids"]), store)
        if len(args) < 2 and _is_plain(base, given) and (output := self._replayed(base, given)) is not None:
            return output
        if self._kv_format.lower() != DEFAULT_FORMAT:
            args, kwargs = (), self._with_format(base, _by_name(base, args, kwargs))
        output = self._own_way(base, *args, **kwargs)
        hidden = cast(tuple[object, ...], output)[0]
        has_cache = kwargs.get("cache") is not None and not torch.is_grad_enabled() and not has_modes()
        if has_cache and is_ours(hidden) and hidden.ndim == 3 and hidden.numel():
            run_cached(_check_finite, hidden[:, -1:])  # padding on the left may hold anything
        return output

    def _own_way(self, base: PreTrainedModel, *args: object, **kwargs: object) -> object:
        return self._wrapped(*args, **kwargs) if self._wrapped else type(base).forward(base, *args, **kwargs)

    def _on_store(self, ids: Tensor, positions: Tensor, store: Store) -> object:
        """For a caller that keeps its own graphs, and has just asked for the runner."""
        assert self._steps
        runner = self._steps.runner
        if not (
            runner.obstacle or runner.has_recorded(ids.shape)
        ):  # the caller's next run is captured, and joins no weights
            runner.step(ids, positions, store)
        hidden = runner.step(ids, positions, store)
        return runner.output_type(last_hidden_state=hidden)

    def _replayed(self, base: PreTrainedModel, given: Mapping[str, object]) -> object:
        """None if the model must go its own way."""
        ids, cache = cast(Tensor, given["input_ids"]), given.get("cache")
        cache = new_cache(base) if cache is None else cache
        if (steps := self._current_steps(base)).runner.obstacle or not (layers := adopt(cache)):
            return None
        first, mask = first_of(layers), cast(Tensor | None, given.get("attention_mask"))
        # Reading the mask waits for the GPU, which a batch that is known to be padded is spared.
        is_padded = ids.shape[1] == 1 and first.lease and first.lease.slots.mask is not None
        if mask is not None and not is_padded and mask.all():
            mask = None
        if mask is not None:
            has_state = any(isinstance(each, RecurrentLayer) for each in layers.values())  # which would take in padding
            if has_state or mask.shape != (len(ids), first.token_count() + ids.shape[1]):
                return None
        try:
            hidden = steps.run(ids, cast(Tensor | None, given.get("position_ids")), mask, layers)
        except vg.UnsupportedError as error:
            steps.runner.refusal = str(error)
            self._explain(base, str(error))
            return None
        run_cached(_check_finite, hidden)
        return steps.runner.output_type(last_hidden_state=hidden, cache=cache)

    def _with_format(self, base: PreTrainedModel, given: dict[str, object]) -> dict[str, object]:
        """The arguments, with a cache that keeps its keys and values in the format that the user asked for."""
        cache = given.get("cache")
        if cache is None and (not _uses_cache(base, given) or base.training):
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


def _by_name(base: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    names = list(inspect.signature(type(base).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False), **kwargs)


def _check_finite(hidden: Tensor) -> None:
    """The last norm spreads a NaN along its row, so one element tells."""
    flag_any(as_array(hidden)[:, :, 0], lambda each: ~vg.isfinite(each), (FloatingPointError, NOT_FINITE))


def _uses_cache(base: PreTrainedModel, given: Mapping[str, object]) -> bool:
    return bool(getattr(base.config, "use_cache", False) if given.get("use_cache") is None else given["use_cache"])


def _is_plain(base: PreTrainedModel, given: Mapping[str, object]) -> bool:
    """Whether a call asks for nothing that a recorded step lacks."""
    if torch.is_grad_enabled() or has_modes() or has_function_modes() or is_transformed():
        return False
    for name, value in given.items():  # only for more outputs does `False` mean the same as leaving it out
        if not (name in _UNDERSTOOD or value is None or (value is False and name.startswith("output_"))):
            return False
    ids, positions, mask = (given.get(name) for name in ("input_ids", "position_ids", "attention_mask"))
    if not (is_ours(ids) and ids.ndim == 2 and ids.numel() and ids.dtype == torch.int64):
        return False
    if given.get("return_dict") is False or not _uses_cache(base, given) or torch.is_autocast_enabled(NAME):
        return False
    if positions is not None:
        are_like_ids = isinstance(positions, Tensor) and (positions.device, positions.dtype) == (ids.device, ids.dtype)
        if not (are_like_ids and cast(Tensor, positions).shape in (ids.shape, (1, ids.shape[1]))):
            return False
    return mask is None or (is_ours(mask) and mask.device == ids.device and mask.ndim == 2 and mask.dtype in DTYPES)
