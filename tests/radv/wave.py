"""One wave's registers, laid out as tinygrad's emulator keeps them."""

import ctypes
import mmap

import numpy as np

EXEC, CONSTANTS, LITERAL, FIRST_VECTOR, PROGRAM_COUNTER = 126, 128, 255, 256, 256
UNSET = 0x7FFF7FFF  # NaN as float32 and as two float16 values
# The emulator reads shared memory for inactive lanes too, at any address. Pages that it never touches cost nothing.
SHARED = np.frombuffer(mmap.mmap(-1, 9 << 30, mmap.MAP_PRIVATE), np.uint32)[1 << 30 :]


def host_bytes(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def field(instruction, name):
    """Its raw bits, where the attribute of that name would be a decoded operand."""
    bits = getattr(type(instruction), name)
    return instruction._raw >> bits.lo & bits.mask


class Wave:
    def __init__(self, lanes, active_lanes, entry, float_constants, arguments):
        self.lanes, self.arguments = np.arange(lanes), arguments
        self.scalars, self.vectors = np.zeros(260, np.uint32), np.full((260, lanes), UNSET, np.uint32)
        self.scalars[CONSTANTS : CONSTANTS + 81] = np.r_[0:65, -1:-17:-1]
        self.scalars[list(float_constants)] = list(float_constants.values())
        self.scalars[EXEC : EXEC + 2].view(np.uint64)[0] = (1 << active_lanes) - 1
        self.counter = self.scalars[PROGRAM_COUNTER : PROGRAM_COUNTER + 2].view(np.uint64).data
        self.counter[0] = entry
        addresses = (self.scalars.ctypes.data, self.vectors.ctypes.data, 0, SHARED.ctypes.data, 0, 0)
        self.buffers = [ctypes.c_uint64(address) for address in addresses]

    def mask(self, register=EXEC):
        bits = np.unpackbits(self.scalars[register : register + 2].view(np.uint8), bitorder="little")
        return bits[: len(self.lanes)].astype(bool)

    def source(self, instruction, number):
        register = field(instruction, f"src{number}")
        if register >= FIRST_VECTOR:
            return self.vectors[register - FIRST_VECTOR]
        return np.full(
            len(self.lanes), instruction.literal if register == LITERAL else self.scalars[register], np.uint32
        )

    def write(self, instruction, values, half=None):
        """In the active lanes: whole words, or their low (0) or high (1) halves."""
        target, active = self.vectors[field(instruction, "vdst")], self.mask()
        target = target.view(values.dtype)
        (target if half is None else target[half::2])[active] = values[active]
