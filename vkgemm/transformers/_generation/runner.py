"""Runs a model's layers as one submission. Whatever a recording cannot serve goes the model's own way."""

import logging
import warnings
import weakref
from typing import Any

import torch

import vkgemm as vg
from vkgemm._plan.plan import next_power_of_two
from vkgemm.torch._compat import NAME, Kernel, has_modes
from vkgemm.torch._compiler.recording import record
from vkgemm.torch._device import faults as _bounds
from vkgemm.torch._device.tensors import as_array, is_ours
from vkgemm.torch._dispatch.dispatch_cache import run_shortcut
from vkgemm.transformers._generation.snapshot import snapshot_of
from vkgemm.transformers._state.cache import Lease, adopt, new_cache
from vkgemm.transformers._state.slots import RecordedCache, Slots, Store, Unrecordable, formats_of

MOST_TOKENS = 512  # in one step, which bounds the memory for activations
FEWEST_PADDED = 16  # a prompt's last part is padded to a power of two, so that few sizes need recording
LEAST_CAPACITY = 1024  # of all sequences together
MOST_RECORDINGS = 32
NOT_FINITE = (
    "the model's activations are NaN or infinite. If they passed float16's 65,504, load it with "
    'kv_format="bf16" and no float16 dtype. Otherwise its weights are damaged'
)
_ARGUMENTS = {"input_ids", "position_ids", "attention_mask", "cache", "use_cache", "return_dict"}


class _Graph:
    """One size of step on one set of slots. A capture could not make slots or join weights, so a run comes first."""

    def __init__(self, batch: int, tokens: int, device: Any) -> None:
        self.inputs = [torch.zeros((batch, tokens), dtype=torch.int64, device=device) for _ in range(2)]
        self.has_run = False
        self._graph: vg.Graph | None = None

    def run(self, step: Kernel, slots: Slots) -> Any:
        if not self.has_run:
            self._hidden, self.has_run = step(*self.inputs, slots), True
            return self._hidden
        if not self._graph:
            with as_array(self.inputs[0]).device.capture() as graph:
                self._hidden = step(*self.inputs, slots)
            self._graph = graph
        self._graph.replay()
        return self._hidden.clone()


def _fill(ids_buffer: Any, positions_buffer: Any, ids: Any, positions: Any) -> None:
    for buffer, given in (map(as_array, each) for each in ((ids_buffer, ids), (positions_buffer, positions))):
        if given.shape[1] < buffer.shape[1]:
            buffer[:, given.shape[1] :] = 0
        buffer[:, : given.shape[1]] = given


def _check_finite(hidden: Any) -> None:
    """The last norm spreads a NaN along its row."""
    _bounds.flag_any(as_array(hidden)[:, -1, 0], lambda each: ~vg.isfinite(each), (FloatingPointError, NOT_FINITE))


class Stepper:
    """It takes the place of the base model's `forward`."""

    def __init__(self, base: Any, kv_format: str) -> None:
        self._base, self._kv_format = weakref.ref(base), kv_format  # a cycle would keep the weights on the device
        self._forget(None)

    @classmethod
    def install(cls, model: Any, kv_format: str) -> None:
        if len({each.device for each in model.parameters()}) > 1:
            _warn_of_format(kv_format, "it is on several devices")
        elif model.is_backend_compatible() and not model.config.is_encoder_decoder:
            model.base_model.forward = cls(model.base_model, kv_format)
        else:
            _warn_of_format(kv_format, "it has an attention of its own")

    def __reduce__(self) -> Any:
        return type(self), (self._base(), self._kv_format)

    def _forget(self, snapshot: Any) -> None:
        self._snapshot, self._can_record = snapshot, True
        self._steps: dict[tuple[int, int], Kernel] = {}
        self._spare: list[Slots] = []
        self._formats: list[str] = []  # of each layer's slots

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        base: Any = self._base()
        if isinstance(store := kwargs.get("cache"), Store):
            return self._on_store(base, args[0] if args else kwargs["input_ids"], kwargs["position_ids"], store)
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or has_modes():
            return type(base).forward(base, *args, **kwargs)
        given = {"input_ids": args[0], **kwargs} if len(args) == 1 else kwargs
        output = self._stepped(base, given) if len(args) < 2 and _is_plain(base, given) else None
        if output is None:
            output = type(base).forward(base, *args, **kwargs)
        if is_ours(hidden := output[0]) and hidden.ndim == 3 and hidden.numel() and kwargs.get("cache") is not None:
            run_shortcut(_check_finite, hidden)
        return output

    def notice_changes(self) -> None:
        """For a caller that brings its own store, and keeps its own graphs."""
        self._is_outdated(self._base())

    def _on_store(self, base: Any, input_ids: Any, position_ids: Any, store: Store) -> Any:
        if self._snapshot is None:
            raise Unrecordable("it has hooks, or is in training mode")
        if not self._formats:
            if not adopt(cache := new_cache(base)):
                raise Unrecordable("some of its layers keep a state other than keys and values")
            self._formats = formats_of(base, len(cache.layers), self._kv_format)
        if input_ids.shape not in self._steps:  # it then runs twice, since only its fused form joins weights
            self._record(base, [input_ids, position_ids], store)
        return self._output_type(last_hidden_state=self._steps[input_ids.shape](input_ids, position_ids, store))

    def _stepped(self, base: Any, given: dict[str, Any]) -> Any:
        ids, cache = given["input_ids"], new_cache(base) if given.get("cache") is None else given["cache"]
        if not adopt(cache):
            return None
        start, lease = cache.get_seq_length(), cache.layers[0].lease
        if start and not lease and ids.shape[1] == 1:
            return None  # beam search takes the tensors back after every step
        must_check = ids.shape[1] > 1 or not lease or lease.spare is not self._spare
        if must_check and not (self._steps and self._can_record):
            self._is_outdated(base)
            must_check = False
        if self._snapshot is None or not self._can_record:
            return None
        positions = given.get("position_ids")
        if positions is None:
            positions = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
        try:
            hidden = self._run(base, ids, positions, cache.layers, start)
        except Unrecordable as error:
            self._can_record = False
            logging.getLogger("vkgemm").info("%s runs an operator at a time: %s", type(base).__name__, error)
            _warn_of_format(self._kv_format, str(error))
            return None
        # Only now, so that the GPU works meanwhile. Until the layers count the new tokens, nothing has changed.
        if must_check and self._is_outdated(base):
            return self._stepped(base, given)
        for layer in cache.layers:
            layer.length = start + ids.shape[1]
        return self._output_type(last_hidden_state=hidden, cache=cache)

    def _is_outdated(self, base: Any) -> bool:
        if (snapshot := snapshot_of(base)) == self._snapshot:
            return False
        self._forget(snapshot)
        return True

    def _run(self, base: Any, ids: Any, positions: Any, layers: list[Any], start: int) -> Any:
        batch, count = ids.shape
        most = max(MOST_TOKENS // next_power_of_two(batch), FEWEST_PADDED)
        sizes = {first: _padded(min(count - first, most)) for first in range(0, count, most)}
        slots, parts = self._slots_for(base, layers, ids, start + sum(sizes.values())), []
        for first, size in sizes.items():
            slots.set_length(start + first)
            graph = slots.graphs.get(size) or slots.graphs.setdefault(size, _Graph(batch, size, ids.device))
            chosen = (ids, positions) if count <= most else (each[:, first : first + most] for each in (ids, positions))
            run_shortcut(_fill, *graph.inputs, *chosen)
            slots.length = None
            step = self._steps.get((batch, size))
            hidden = graph.run(step, slots) if step else self._record(base, graph.inputs, slots)
            slots.length = start + first + size
            parts.append(hidden if first + size <= count else hidden[:, : count - first])
        _bounds.expect_checks(as_array(graph.inputs[0]).device)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _slots_for(self, base: Any, layers: list[Any], ids: Any, needed: int) -> Slots:
        lease, batch = layers[0].lease, len(ids)
        is_current = lease and lease.spare is self._spare and all(each.lease is lease for each in layers)
        if is_current and lease.slots.batch == batch and lease.slots.capacity >= needed:
            slots: Slots = lease.slots
            return slots
        capacity = max(next_power_of_two(needed), LEAST_CAPACITY // next_power_of_two(batch))
        self._formats = self._formats or formats_of(base, len(layers), self._kv_format)
        if self._spare and self._spare[0].batch == batch and capacity <= self._spare[0].capacity <= 4 * capacity:
            slots = self._spare.pop()
        else:
            self._spare.clear()
            slots = Slots(len(layers), batch, capacity, as_array(ids).device)
        slots.set_length(0)
        new, slots.length = Lease(slots, self._spare, base.dtype), None
        for layer in layers:
            layer.enter_slots(new, self._formats[layer.index])
        slots.length = layers[0].length
        return slots

    def _record(self, base: Any, inputs: list[Any], store: Store) -> Any:
        cache = RecordedCache(store, self._formats)

        def forward(ids: Any, positions: Any, _: Store) -> Any:
            output = type(base).forward(base, input_ids=ids, position_ids=positions, cache=cache, use_cache=True)
            if len(cache.served) < len(cache) or set(output.keys()) != {"last_hidden_state", "cache"}:
                raise NotImplementedError("some of its layers do not attend, or it gives more than the last states")
            self._output_type = type(output)
            return output.last_hidden_state

        try:
            with torch.inference_mode(False), torch.no_grad():
                hidden, step = record(forward, *inputs, store)
        except (NotImplementedError, TypeError, AttributeError) as error:  # as when it takes an `Arrival` for a tensor
            raise Unrecordable(error) from None
        if len(self._steps) >= MOST_RECORDINGS:
            del self._steps[next(iter(self._steps))]
        self._steps[inputs[0].shape] = step
        return hidden


def _padded(tokens: int) -> int:
    return tokens if tokens == 1 else max(next_power_of_two(tokens), FEWEST_PADDED)


def _is_plain(base: Any, given: Any) -> bool:
    ids, positions, mask = (given.get(name) for name in ("input_ids", "position_ids", "attention_mask"))
    if any(each is not None and each is not False for name, each in given.items() if name not in _ARGUMENTS):
        return False
    if not (is_ours(ids) and ids.ndim == 2 and ids.numel() and ids.dtype == torch.int64):
        return False
    uses_cache = getattr(base.config, "use_cache", False) if given.get("use_cache") is None else given["use_cache"]
    if given.get("return_dict") is False or not uses_cache or torch.is_autocast_enabled(NAME):
        return False
    if positions is not None and not (
        positions.device == ids.device
        and positions.dtype == ids.dtype
        and positions.shape in (ids.shape, ids[:1].shape)
    ):
        return False
    return mask is None or (torch.is_tensor(mask) and mask.ndim == 2 and bool(mask.all()))


def _warn_of_format(kv_format: str, cause: str) -> None:
    if kv_format.lower() != "f16":
        warnings.warn(f"vkgemm: kv_format has no effect on this model, since {cause}", stacklevel=2)
