"""`Kernel`: a user's SPIR-V, run on arrays like any other operation."""

import hashlib
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vkgemm._core import modules
from vkgemm._core.spirv import Member, Shader
from vkgemm._engine.array import Array, check_same_device
from vkgemm._engine.launch import Request, launch
from vkgemm._plan.layout import as_shape
from vkgemm._plan.own_kernel import OwnKernel, plan_own_kernel

PUSH_CONSTANT_BYTES = 128


class Kernel:
    """A compute shader whose arguments are its push constants: first the arrays' addresses, and then any numbers.

    `writes` names the arrays that it writes, by position or name; by default, all of them.
    `constants` sets specialization constants, by id or name.
    """

    def __init__(
        self,
        spirv: bytes | str | os.PathLike[str],
        *,
        writes: Iterable[int | str] | None = None,
        constants: Mapping[Any, Any] | None = None,
        name: str = "kernel",
    ) -> None:
        module = Path(spirv).read_bytes() if isinstance(spirv, str | os.PathLike) else bytes(memoryview(spirv))
        try:
            shader = Shader(module)
            self._members, values = shader.members(), _constant_words(shader, constants or {})
            size, self._arrays = shader.workgroup_size(values), _count_addresses(self._members)
            written = _written(self._members[: self._arrays], writes)
            if len(size) != 3 or not all(size):
                raise ValueError(f"a workgroup cannot have the size {size}")
        except (ValueError, LookupError) as error:
            reason = error if isinstance(error, ValueError) else "the SPIR-V is damaged; check it with spirv-val"
            raise ValueError(f"Kernel: {reason}") from None
        self._number_bytes = _end_of(self._members) - 8 * self._arrays
        arguments = {str(slot): (8 * slot, "Q") for slot in range(self._arrays)}
        arguments["numbers"] = (8 * self._arrays, f"{self._number_bytes}s")
        key = f"own_kernel.{hashlib.sha256(module).hexdigest()[:16]}"
        ids = {str(id): id for id, _ in shader.constants().values()}
        modules.own_modules[key] = (module, {"arguments": arguments, "constants": ids})
        by_id = tuple((str(id), word) for id, word in values.items())
        self._kernel = OwnKernel(str(name), key, shader.version, frozenset(shader.capabilities), size, by_id, written)

    def __call__(self, groups: int | tuple[int, ...], *arguments: Any) -> None:
        """Queue so many workgroups, on up to three axes, or add them to this thread's capture."""
        name, members, arrays = self._kernel.name, self._members, arguments[: self._arrays]
        grid = as_shape(name, groups)
        if not 1 <= len(grid) <= 3 or min(grid) < 0:
            raise ValueError(f"{name}: groups must be one to three counts, not {groups!r}")
        if len(arguments) != len(members):
            raise TypeError(f"{name} takes {[member.name for member in members]}, but got {len(arguments)} arguments")
        for member, array in zip(members, arrays, strict=False):
            if type(array) is not Array or array._layout.quantized or not array._layout.is_contiguous:
                raise TypeError(f"{name}: {member.name!r} must be a contiguous Array in one buffer, and not quantized")
            check_same_device(name, arrays[0].device, array.device)
        numbers = bytearray(self._number_bytes)
        for member, value in zip(members[self._arrays :], arguments[self._arrays :], strict=True):
            word = _packed(f"{name}: {member.name!r}", member.code, value)
            start = member.offset - 8 * self._arrays
            numbers[start : start + len(word)] = word
        launch(arrays[0].device, Request(plan_own_kernel, (self._kernel, (*grid, 1, 1)[:3], bytes(numbers))), arrays)

    def __repr__(self) -> str:
        return f"Kernel({self._kernel.name!r}, arguments={[member.name for member in self._members]})"


def _packed(what: str, code: str, value: Any) -> bytes:
    try:
        return struct.pack(f"<{code}", *(value if code[0].isdigit() else (value,)))
    except (struct.error, TypeError, OverflowError):
        kind = {"I": "uint", "i": "int", "f": "float", "q": "int64", "Q": "uint64"}[code[-1]]
        raise ValueError(f"{what} must be {code[:-1] or 'one'} {kind}, not {value!r}") from None


def _constant_words(shader: Shader, given: Mapping[Any, Any]) -> dict[int, int]:
    declared = shader.constants()
    if unknown := [key for key in given if key not in declared]:
        raise ValueError(f"the shader has no 32-bit specialization constant {unknown[0]!r}, only {list(declared)}")
    words = {declared[key][0]: _packed(f"the constant {key!r}", declared[key][1], given[key]) for key in given}
    return {id: int.from_bytes(word, "little") for id, word in words.items()}


def _end_of(members: list[Member]) -> int:
    return max(member.offset + struct.calcsize(f"<{member.code}") for member in members)


def _count_addresses(members: list[Member]) -> int:
    offsets = [member.offset for member in members if member.code == "Q"]
    if (
        not offsets
        or offsets != [member.offset for member in members[: len(offsets)]]
        or offsets != list(range(0, 8 * len(offsets), 8))
    ):
        raise ValueError("the push constants must start with the arrays' addresses; a uint64_t counts as one")
    if _end_of(members) > PUSH_CONSTANT_BYTES:
        raise ValueError(f"the push constants take {_end_of(members)} bytes, and may take {PUSH_CONSTANT_BYTES}")
    return len(offsets)


def _written(arrays: list[Member], writes: Iterable[int | str] | None) -> tuple[bool, ...]:
    named = list(range(len(arrays))) if writes is None else [writes] if isinstance(writes, str | int) else list(writes)
    names = [member.name for member in arrays]
    if not named or any(each not in (*names, *range(len(names))) for each in named):
        raise ValueError(f"writes must name some of the arrays {names}, not {named}")
    return tuple(slot in named or name in named for slot, name in enumerate(names))
