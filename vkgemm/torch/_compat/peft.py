"""What the device touches of peft, which it never imports. tests/transformers/test_training_compat.py checks it."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple, Protocol, cast

from torch.nn import Module

from vkgemm.torch._compat.imports import after_import
from vkgemm.torch._compat.modules import children_of
from vkgemm.torch._compat.operators import Kernel, wrap


class _LoraLayer(Protocol):
    active_adapters: list[str]
    merged_adapters: list[str]
    disable_adapters: bool
    cast_input_dtype_enabled: bool
    scaling: dict[str, float]
    lora_variant: dict[str, object]


class Lora(NamedTuple):
    """It adds `scale * b(a(dropout(x)))` to `base(x)`."""

    base: Module
    dropout: Module
    a: Module
    b: Module
    scale: float


def is_lora_linear(module: Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def plain_lora_of(module: Module) -> Lora | None:
    """None unless the layer runs one adapter of the usual kind."""
    layer, children = cast(_LoraLayer, module), children_of(module)
    names = layer.active_adapters
    if len(names) != 1 or layer.disable_adapters or layer.merged_adapters or not layer.cast_input_dtype_enabled:
        return None
    parts = [children_of(cast(Module, children[each])).get(names[0]) for each in ("lora_dropout", "lora_A", "lora_B")]
    if None in parts or names[0] in layer.lora_variant:
        return None
    dropout, a, b = cast(list[Module], parts)
    return Lora(cast(Module, children["base_layer"]), dropout, a, b, layer.scaling[names[0]])


def adapted_by(layer: Module) -> tuple[Module, str]:
    """The module and the name of the parameter that an adapter's layer merges into."""
    return cast(Callable[[], Module], layer.get_base_layer)(), vars(layer).get("parameter_name", "weight")


def merged_count(layer: Module) -> int:
    return len(cast(_LoraLayer, layer).merged_adapters)


def serve_peft(merge: Kernel, unmerge: Kernel, make_trainable: Callable[[Module], None]) -> None:
    """The first two take the place of those methods in every kind of layer, and are given the usual one first.

    The third gets each copy that `modules_to_save` makes.
    """

    def update(usual: Kernel, wrapper: Module, *args: object, **kwargs: object) -> None:
        usual(wrapper, *args, **kwargs)
        make_trainable(wrapper.get_submodule("modules_to_save"))

    def patch_all(peft: ModuleType) -> None:
        for kind in set(_subclasses(peft.tuners.tuners_utils.BaseTunerLayer)):
            for name, ours in ("merge", merge), ("unmerge", unmerge):
                if name in vars(kind):
                    wrap(kind, name, ours)
        wrap(peft.utils.other.ModulesToSaveWrapper, "update", update)

    after_import("peft", patch_all)


def _subclasses(kind: type) -> Iterator[type]:
    each: type
    for each in kind.__subclasses__():
        yield from (each, *_subclasses(each))
