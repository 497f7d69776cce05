"""Our own versions of the instructions that the emulator gets wrong."""

import ml_dtypes
import numpy as np

from tests.radv.wave import FIRST_VECTOR, LITERAL, SHARED, field

SIDE = 16  # of a matrix
FLOATS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}
FLOAT_CONSTANTS = range(240, 249)
ARGUMENTS_PAGE = 0xFFFF8000  # a pointer to push constants has 32 bits, and the shader puts these above them


def matrix_product(wave, instruction, name, is_rdna4):
    """The emulator takes no constant sums, and knows only 32 lanes."""
    _, _, sums_name, _, operands_name = name.split("_")
    lanes, held = wave.lanes[:, None], SIDE * SIDE // len(wave.lanes)
    group, each = lanes // SIDE, np.arange(held)
    rows = np.array([0, 8, 4, 12])[group] + each if is_rdna4 else group + each * (len(lanes) // SIDE)

    def elements(operand, dtype, count):
        first = field(instruction, operand) % FIRST_VECTOR
        return wave.vectors[first : first + count * np.dtype(dtype).itemsize // 4].T.copy().view(dtype)

    def operand(number):
        dtype = FLOATS.get(operands_name, "i1" if instruction.neg >> number & 1 else "u1")
        values = elements(f"src{number}", dtype, held if is_rdna4 else SIDE)
        if not is_rdna4:
            copies = values.view(np.uint8).reshape(len(lanes) // SIDE, -1)
            assert (copies == copies[0]).all(), "RDNA3 needs the same A and B in each group of 16 lanes"
            return values[:SIDE].astype(np.float64)
        matrix = np.empty((SIDE, SIDE))
        matrix[lanes % SIDE, rows] = values
        return matrix

    assert wave.mask().all()
    assert not instruction.opsel
    assert operands_name not in FLOATS or not (instruction.neg or instruction.neg_hi)
    dtype = {"F32": "f4", "F16": "f2", "I32": "i4"}[sums_name]
    step = 2 if sums_name == "F16" and not is_rdna4 else 1  # RDNA3 gives each float16 sum a whole register
    if field(instruction, "src2") >= FIRST_VECTOR:
        earlier = elements("src2", dtype, held * step)[:, ::step]
    else:
        earlier = wave.scalars[field(instruction, "src2")].view("i4" if sums_name == "I32" else "f4")
    result, first = elements("vdst", dtype, held * step), field(instruction, "vdst")
    total = (operand(0) @ operand(1).T)[rows, lanes % SIDE] + earlier
    result[:, ::step] = total.astype(np.int64) if sums_name == "I32" else total
    wave.vectors[first : first + result.view(np.uint32).shape[1]] = result.view(np.uint32).T


def mixed_fma(wave, instruction, name, is_rdna4):
    """The emulator narrows a constant to float16 even where it is read as float32."""

    def source(number):
        is_half = (instruction.opsel_hi | instruction.opsel_hi2 << 2) >> number & 1
        bits = wave.source(instruction, number)
        if is_half and field(instruction, f"src{number}") not in FLOAT_CONSTANTS:
            values = bits.view(np.float16)[instruction.opsel >> number & 1 :: 2].astype(np.float64)
        else:
            values = bits.view(np.float32).astype(np.float64)
        values = abs(values) if instruction.neg_hi >> number & 1 else values
        return -values if instruction.neg >> number & 1 else values

    assert not instruction.clmp
    result = (source(0) * source(1) + source(2)).astype(np.float32)
    if name.endswith("F32"):
        wave.write(instruction, result)
    else:
        wave.write(instruction, result.astype(np.float16), half=int("HI" in name))


def permute_lanes(wave, instruction, name, is_rdna4):
    """The emulator permutes in place, one lane after another."""
    picks = int(wave.source(instruction, 1)[0]) | int(wave.source(instruction, 2)[0]) << 32
    within = np.array([picks >> 4 * (lane % 16) & 15 for lane in wave.lanes.tolist()])
    wave.write(instruction, wave.source(instruction, 0)[(wave.lanes & ~15 ^ 16 * ("X16" in name)) + within])


def swizzle(wave, instruction, name, is_rdna4):
    """The emulator cannot parse its description. Only the form with three masks is written here."""
    pattern = instruction.offset1 << 8 | instruction.offset0
    assert pattern < 0x8000
    sources = wave.lanes & 32 | (wave.lanes & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10
    wave.write(instruction, (wave.vectors[field(instruction, "addr")] * wave.mask())[sources])


def permute_halves(wave, instruction, name, is_rdna4):
    """The emulator exchanges in place."""
    wave.write(instruction, wave.source(instruction, 0)[wave.lanes ^ 32])


def permute_by_address(wave, instruction, name, is_rdna4):
    """RDNA3 stays inside each half of 64 lanes, and RDNA4 does not. The emulator knows neither."""
    addresses = wave.vectors[field(instruction, "addr")] + (instruction.offset1 << 8 | instruction.offset0)
    span = len(wave.lanes) if is_rdna4 else 32
    sources = wave.lanes // span * span + addresses // 4 % span
    wave.write(instruction, (wave.vectors[field(instruction, "data0")] * wave.mask())[sources])


def replicate_bits(wave, instruction, name, is_rdna4):
    """The emulator cannot compile it."""
    register = field(instruction, "ssrc0")
    bits = int(instruction.literal if register == LITERAL else wave.scalars[register])
    doubled = sum(3 << 2 * bit for bit in range(32) if bits >> bit & 1)
    wave.scalars[field(instruction, "sdst") :][:2] = doubled & 0xFFFFFFFF, doubled >> 32


def swap(wave, instruction, name, is_rdna4):
    """The emulator writes only one of the two."""

    def place(number):
        return wave.vectors[number] if "B32" in name else wave.vectors[number % 128].view(np.uint16)[number // 128 :: 2]

    a, b, active = place(field(instruction, "vdst")), place(field(instruction, "src0") - FIRST_VECTOR), wave.mask()
    a[active], b[active] = b[active], a[active]


def select(wave, instruction, name, is_rdna4):
    """The emulator reads only 32 lanes of the mask."""

    def source(number):
        size = wave.source(instruction, number) & np.uint32(0xFFFFFFFF >> (instruction.abs >> number & 1))
        return size ^ np.uint32((instruction.neg >> number & 1) << 31)

    wave.write(instruction, np.where(wave.mask(field(instruction, "src2")), source(1), source(0)))


def load_shared_half(wave, instruction, name, is_rdna4):
    """The emulator reads the wrong half of a word."""
    addresses = wave.vectors[field(instruction, "addr")] * wave.mask() + (
        instruction.offset1 << 8 | instruction.offset0
    )
    wave.write(instruction, SHARED.view(np.uint16)[addresses // 2], half=int(name.endswith("HI")))


def append(wave, instruction, name, is_rdna4):
    """The emulator cannot compile it. A shared counter grows by the active lanes, and each gets its earlier value."""
    counters, at = SHARED.view(np.uint32), (instruction.offset1 << 8 | instruction.offset0) // 4
    earlier = np.full(len(wave.lanes), counters[at])
    counters[at] += int(wave.mask().sum())
    wave.write(instruction, earlier)


def load_arguments(wave, instruction, name, is_rdna4):
    """Only push constants, which no host address can stand for. For any other load it declines."""
    low, high = map(int, wave.scalars[2 * field(instruction, "sbase") :][:2])
    if high != ARGUMENTS_PAGE:
        return NotImplemented
    start = (
        low + field(instruction, "ioffset" if is_rdna4 else "offset") + int(wave.scalars[field(instruction, "soffset")])
    )
    words = wave.arguments[start // 4 :][: int(name.rpartition("_B")[2]) // 32]
    wave.scalars[field(instruction, "sdata") :][: len(words)] = words
    return None


# By the start of the instruction's name.
STAND_INS = {
    "V_WMMA": matrix_product,
    "V_FMA_MIX": mixed_fma,
    "V_PERMLANE16": permute_lanes,
    "V_PERMLANEX16": permute_lanes,
    "DS_SWIZZLE": swizzle,
    "V_PERMLANE64": permute_halves,
    "DS_BPERMUTE": permute_by_address,
    "S_BITREPLICATE": replicate_bits,
    "V_SWAP_B": swap,
    "V_CNDMASK_B32_E64": select,
    "DS_LOAD_U16_D16": load_shared_half,
    "DS_APPEND": append,
    "S_LOAD": load_arguments,
}
