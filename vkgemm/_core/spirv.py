"""Reads what the host must know of a user's compute shader. The numbers are the SPIR-V specification's."""

import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

MAGIC, HEADER_WORDS = 0x07230203, 5
OP_NAME, OP_ENTRY_POINT, OP_EXECUTION_MODE, OP_CAPABILITY, OP_EXECUTION_MODE_ID = 5, 15, 16, 17, 331
OP_TYPE_BOOL, OP_TYPE_INT, OP_TYPE_FLOAT, OP_TYPE_VECTOR, OP_TYPE_STRUCT, OP_TYPE_POINTER = 20, 21, 22, 23, 30, 32
OP_CONSTANT, OP_COMPOSITE, OP_SPEC_TRUE, OP_SPEC_FALSE, OP_SPEC_CONSTANT, OP_SPEC_COMPOSITE = 43, 44, 48, 49, 50, 51
OP_FUNCTION_END, OP_VARIABLE, OP_DECORATE, OP_MEMBER_DECORATE, OP_MEMBER_NAME = 56, 59, 71, 72, 6
SPEC_ID, BUILT_IN, BINDING, OFFSET = 1, 11, 33, 35
COMPUTE, LOCAL_SIZE, LOCAL_SIZE_ID, WORKGROUP_SIZE, PUSH_CONSTANT = 5, 17, 38, 25, 9


class Member(NamedTuple):
    """Of the push constants."""

    name: str
    offset: int
    code: str  # `struct`'s; "Q" is an address


def instructions(module: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each instruction's opcode, and all its words."""
    words, at = struct.unpack(f"<{len(module) // 4}I", module), HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        if not 0 < length <= len(words) - at:
            raise ValueError("the SPIR-V is cut off or damaged")
        yield words[at] & 0xFFFF, words[at : at + length]
        at += length


def text(words: tuple[int, ...]) -> str:
    return struct.pack(f"<{len(words)}I", *words).split(b"\0")[0].decode(errors="replace")


class Shader:
    """A module that is not valid SPIR-V gives a `ValueError` or a `LookupError`, where that shows in what is read."""

    def __init__(self, module: bytes) -> None:
        if len(module) % 4 or len(module) < 4 * HEADER_WORDS or struct.unpack_from("<I", module)[0] != MAGIC:
            raise ValueError("this is not SPIR-V; compile the GLSL with glslc --target-env=vulkan1.2")
        found, self.version = list(instructions(module)), (module[6], module[5])
        if not found or found[-1][0] != OP_FUNCTION_END:
            raise ValueError("the SPIR-V is cut off or damaged")
        self._operands: defaultdict[int, list[tuple[int, ...]]] = defaultdict(list)
        for opcode, words in found:
            self._operands[opcode].append(words[1:])
        if [(each[0], text(each[2:])) for each in self._operands[OP_ENTRY_POINT]] != [(COMPUTE, "main")]:
            raise ValueError("the module must be one compute shader, whose entry point is main")
        if self._decorated(BINDING):
            raise ValueError("the shader has descriptors; pass each array as a buffer_reference in the push constants")
        self.capabilities = {each[0] for each in self._operands[OP_CAPABILITY]}
        self._codes = self._type_codes()

    def members(self) -> list[Member]:
        pointed = {each[0]: each[2] for each in self._operands[OP_TYPE_POINTER]}
        blocks = [pointed[each[0]] for each in self._operands[OP_VARIABLE] if each[2] == PUSH_CONSTANT]
        types = next((each[1:] for each in self._operands[OP_TYPE_STRUCT] if each[0] in blocks), ())
        names = {each[1]: text(each[2:]) for each in self._operands[OP_MEMBER_NAME] if each[0] in blocks}
        decorations = (each for each in self._operands[OP_MEMBER_DECORATE] if each[0] in blocks)
        offsets = {each[1]: each[3] for each in decorations if each[2] == OFFSET}
        if any(type not in self._codes for type in types):
            raise ValueError("the push constants may hold only addresses, 32-bit numbers, their vectors, and int64")
        return [Member(names.get(i, str(i)), offsets[i], self._codes[type]) for i, type in enumerate(types)]

    def constants(self) -> dict[int | str, tuple[int, str]]:
        """The id and `struct` code of each specialization constant of 32 bits, by that id and by its name."""
        names, ids = {each[0]: text(each[1:]) for each in self._operands[OP_NAME]}, self._decorated(SPEC_ID)
        declared = (
            each for opcode in (OP_SPEC_TRUE, OP_SPEC_FALSE, OP_SPEC_CONSTANT) for each in self._operands[opcode]
        )
        return {
            key: (ids[result], self._codes[type])
            for type, result, *_ in declared
            if result in ids and self._codes.get(type) in ("I", "i", "f")
            for key in (ids[result], names.get(result, ids[result]))
        }

    def workgroup_size(self, specialized: Mapping[int, int]) -> tuple[int, ...]:
        values = {each[1]: each[2] for opcode in (OP_CONSTANT, OP_SPEC_CONSTANT) for each in self._operands[opcode]}
        values |= {result: specialized[id] for result, id in self._decorated(SPEC_ID).items() if id in specialized}
        built_in = [result for result, kind in self._decorated(BUILT_IN).items() if kind == WORKGROUP_SIZE]
        composites = self._operands[OP_COMPOSITE] + self._operands[OP_SPEC_COMPOSITE]
        by_ids = [each[2:] for each in composites if each[1] in built_in]  # which overrides the modes
        by_ids += [each[2:] for each in self._operands[OP_EXECUTION_MODE_ID] if each[1] == LOCAL_SIZE_ID]
        literals = [each[2:] for each in self._operands[OP_EXECUTION_MODE] if each[1] == LOCAL_SIZE]
        return tuple(values[result] for result in by_ids[0]) if by_ids else literals[0]

    def _decorated(self, decoration: int) -> dict[int, Any]:
        return {each[0]: each[2] for each in self._operands[OP_DECORATE] if each[1] == decoration}

    def _type_codes(self) -> dict[int, str]:
        numbers: dict[tuple[int, ...], str] = {(32, 0): "I", (32, 1): "i", (64, 0): "Q", (64, 1): "q"}
        codes = {each[0]: numbers[each[1:]] for each in self._operands[OP_TYPE_INT] if each[1:] in numbers}
        codes |= {each[0]: "f" for each in self._operands[OP_TYPE_FLOAT] if each[1] == 32}
        vectors = (each for each in self._operands[OP_TYPE_VECTOR] if codes.get(each[1]) in ("I", "i", "f"))
        codes |= {result: f"{count}{codes[element]}" for result, element, count in vectors}
        codes |= {each[0]: "I" for each in self._operands[OP_TYPE_BOOL]}
        return codes | {each[0]: "Q" for each in self._operands[OP_TYPE_POINTER]}
