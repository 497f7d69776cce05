"""What a SPIR-V module declares once a dispatch has set its specialization constants."""

import array
import functools
import math
import operator
from typing import NamedTuple

from vkgemm._core import modules, spirv

# Numbers from the SPIR-V specification.
BOOL, INT, FLOAT, VECTOR, MATRIX, ARRAY, STRUCT, POINTER, COOPERATIVE_MATRIX = 20, 21, 22, 23, 24, 28, 30, 32, 4456
TRUE, FALSE, CONSTANT, COMPOSITE = 41, 42, 43, 44
SPEC_TRUE, SPEC_FALSE, SPEC_CONSTANT, SPEC_COMPOSITE, SPEC_OPERATION = 48, 49, 50, 51, 52
CAPABILITY, FUNCTION, VARIABLE, DECORATE, SPEC_ID, WORKGROUP = 17, 54, 59, 71, 1, 4
COMPOSITE_EXTRACT, ACCESS_CHAIN, MATRIX_LOAD, MATRIX_STORE = 81, 65, 4457, 4458
CAPABILITIES = {9: "float16", 61: "subgroup_ops", 6019: "integer_dot"}
OPERATIONS = {
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: lambda a, b: a // b if b else 0,
    137: lambda a, b: a % b if b else 0,
    164: operator.eq,
    165: operator.ne,
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    169: lambda condition, a, b: a if condition else b,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    174: operator.ge,
    176: operator.lt,
    178: operator.le,
    194: operator.rshift,
    196: operator.lshift,
    197: operator.or_,
    199: operator.and_,
}


class Matrix(NamedTuple):
    type: str
    of_workgroup: bool
    rows: int
    columns: int
    use: int  # A, B, or the sums


@functools.cache
def _declarations(module):
    words, at, found = array.array("I", modules.spirv(module)), 5, []
    while words[at] & 0xFFFF != FUNCTION:
        found.append((words[at] & 0xFFFF, *words[at + 1 : at + (words[at] >> 16)]))
        at += words[at] >> 16
    return found


@functools.cache
def _matrix_arrays(module):
    found = [(code, *words[1:]) for code, words in spirv.instructions(modules.spirv(module))]
    bases = {words[1]: words[2] for code, *words in found if code == ACCESS_CHAIN}
    return {
        bases.get(words[2 * (code == MATRIX_LOAD)]) for code, *words in found if code in (MATRIX_LOAD, MATRIX_STORE)
    }


class Specialized:
    def __init__(self, dispatch):
        ids = modules.manifest()[dispatch.module]["constants"]
        given = {0: dispatch.threads} | {ids[name]: int(value) for name, value in dispatch.constants.items()}
        self._set, self._types, self._constants, self._shared, self.features = {}, {}, {}, {}, set()
        self._module = dispatch.module
        for code, *words in _declarations(dispatch.module):
            if code == DECORATE and words[1] == SPEC_ID and words[2] in given:
                self._set[words[0]] = given[words[2]]
            elif BOOL <= code <= POINTER or code == COOPERATIVE_MATRIX:
                self._types[words[0]] = (code, *words[1:])
            elif TRUE <= code <= SPEC_OPERATION:
                self._constants[words[1]] = (code, *words[2:])
            elif code == VARIABLE and words[2] == WORKGROUP:
                self._shared[words[1]] = self._types[words[0]][2]
            elif code == CAPABILITY and words[0] in CAPABILITIES:
                self.features.add(CAPABILITIES[words[0]])

    def shared_bytes(self):
        """In the order of declaration and with std430's alignment, which is the most that a driver may take."""
        return self._end_of(self._shared.values())

    def matrix_array_starts(self):
        """Of the shared arrays that matrices are loaded from or stored to, in the same layout."""
        used, types = _matrix_arrays(self._module), list(self._shared.values())
        ends = {id: self._end_of(types[: i + 1]) for i, id in enumerate(self._shared) if id in used}
        return [end - self._layout(self._shared[id])[0] for id, end in ends.items()]

    def matrices(self):
        declared = [words for code, *words in self._types.values() if code == COOPERATIVE_MATRIX]
        return {
            Matrix(self._type_name(element), self._value(scope) == 2, *map(self._value, others))
            for element, scope, *others in declared
        }

    def _type_name(self, type):
        code, bits, *encoding = self._types[type]
        return f"{'BF' if (code, encoding) == (FLOAT, [0]) else 'F' if code == FLOAT else 'I'}{bits}"

    def _end_of(self, types):
        end = 0
        for size, alignment in map(self._layout, types):
            end = math.ceil(end / alignment) * alignment + size
        return end

    def _layout(self, type):
        """Its size and alignment."""
        code, *words = self._types[type]
        if code in (BOOL, INT, FLOAT):
            return (words[0] // 8 if words else 4,) * 2
        if code == STRUCT:
            return self._end_of(words), max(self._layout(member)[1] for member in words)
        size, alignment = self._layout(words[0])
        if code == VECTOR:
            return size * words[1], size * (words[1] + words[1] % 2)
        count = {MATRIX: int, ARRAY: self._value}[code](words[1])
        return count * math.ceil(size / alignment) * alignment, alignment

    def _value(self, id):
        if id in self._set:
            return self._set[id]
        code, *words = self._constants[id]
        if code in (COMPOSITE, SPEC_COMPOSITE):
            return [self._value(part) for part in words]
        if code != SPEC_OPERATION:
            return words[0] if code in (CONSTANT, SPEC_CONSTANT) else int(code in (TRUE, SPEC_TRUE))
        if words[0] == COMPOSITE_EXTRACT:
            return self._value(words[1])[words[2]]
        return int(OPERATIONS[words[0]](*map(self._value, words[1:]))) & 0xFFFFFFFF
