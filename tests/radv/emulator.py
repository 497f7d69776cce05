"""Runs a dispatch in tinygrad's emulator, on the host's memory. Each wave runs alone as far as its next barrier."""

import itertools

import numpy as np
from test.mockgpu.amd import emu

from tests.radv.stand_ins import STAND_INS, load_arguments
from tests.radv.wave import FIRST_VECTOR, SHARED, UNSET, Wave, field, host_bytes

SHARED_WORDS = 16384
BARRIERS = ("S_BARRIER", "S_BARRIER_WAIT")


class _LaneCount(int):
    """The emulator takes `== 64` to mean CDNA, whose 16-bit writes and null register differ from RDNA's."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return self is other


class Emulator:
    def __init__(self, family, lanes):
        self._family, self._lanes, self._steps = family, lanes, {}
        self.instructions = 0
        count = _LaneCount(lanes)
        emu._wave_size = lambda _: count
        for names in (emu.ir3, emu.ir4):  # missing from its table of paired instructions
            emu.VOPD_TO_VOP2[names.VOPDOp.V_DUAL_MUL_DX9_ZERO_F32] = emu.ir3.VOP2Op.V_MUL_DX9_ZERO_F32_E32
        # It returns an atomic's old value if RDNA3's flag asks for that. RDNA4 has the flag in another field.
        emu.ir4.VGLOBAL.glc = property(lambda instruction: instruction.th & 1)

    def dispatch(self, kernel, arguments, grid):
        assert kernel.lanes == self._lanes, f"it was compiled for {kernel.lanes} lanes"
        assert not kernel.scratch_bytes, f"it spills {kernel.scratch_bytes} bytes"
        words, first, counts = np.frombuffer(arguments.ljust(256, b"\0"), np.uint32), (0, 0, 0, *grid)[-6:-3], grid[-3:]
        for group in itertools.product(
            *(range(start, start + count) for start, count in zip(first, counts, strict=True))
        ):
            SHARED[:SHARED_WORDS] = UNSET
            waves = [self._start(kernel, words, counts, group, i) for i in range(-(-kernel.threads // self._lanes))]
            while waves := [wave for wave in waves if wave.counter[0] != emu.ENDPGM_PC]:
                for wave in waves:
                    self._run_to_barrier(wave)

    def _start(self, kernel, words, grid, group, number):
        lanes, (x, y, z) = self._lanes, group
        wave = Wave(lanes, min(lanes, kernel.threads - number * lanes), kernel.code.ctypes.data, emu.F32_INLINE, words)
        wave.vectors[0] = number * lanes + wave.lanes
        inlined = [word for i, word in enumerate(words) if kernel.inlined_words >> i & 1]
        wave.scalars[kernel.arguments_register :][: len(inlined)] = inlined
        if kernel.grid_register >= 0:
            wave.scalars[kernel.grid_register :][:3] = grid
        # What the hardware adds after the driver's own registers. RDNA4 has the group in ttmp7 to ttmp9 instead.
        offered = {} if self._family == "rdna4" else {7: x, 8: y, 9: z}
        offered[10] = number << 20 | -(-kernel.threads // lanes)
        added = [value for bit, value in offered.items() if kernel.resources >> bit & 1]
        wave.scalars[kernel.resources >> 1 & 31 :][: len(added)] = added
        wave.scalars[115:118] = z << 16 | y, number << 25, x
        return wave

    def _run_to_barrier(self, wave):
        steps, counter, is_barrier = self._steps, wave.counter, False
        while not is_barrier and (address := counter[0]) != emu.ENDPGM_PC:
            if address not in steps:
                steps[address] = self._decode(address)
            step, is_barrier = steps[address]
            step(wave)
            self.instructions += 1

    def _compiled(self, address):
        (program, runtime), _ = emu._decode_at(address, self._family)
        return lambda wave: runtime.fxn(*[wave.buffers[number] for number in program.arg.globals])

    def _decode(self, address):
        instruction = emu.decode_inst(host_bytes(address, 16).tobytes(), self._family)
        name = emu._op_name(instruction)
        if "DPP16" in type(instruction).__name__:
            return self._after_shuffling(instruction, address), False
        stand_in = next((function for start, function in STAND_INS.items() if name.startswith(start)), None)
        if stand_in is None:
            return self._compiled(address), name in BARRIERS
        otherwise, size = stand_in is load_arguments and self._compiled(address), instruction.size()

        def step(wave):
            if stand_in(wave, instruction, name, self._family == "rdna4") is NotImplemented:
                otherwise(wave)
            else:
                wave.counter[0] += size

        return step, False

    def _after_shuffling(self, instruction, address):
        """The emulator shuffles in place. So it gets an instruction that reads a register which we have shuffled."""
        assert instruction.row_mask == instruction.bank_mask == 15
        lanes, control = np.arange(self._lanes), instruction.dpp
        if control < 0x100:  # within fours
            sources = lanes & ~3 | control >> 2 * (lanes & 3) & 3
        elif control >> 4 == 0x12:  # each sixteen rotated
            sources = lanes & ~15 | lanes - control & 15
        elif control >> 4 == 0x15:  # one lane of each sixteen
            sources = lanes & ~15 | control & 15
        else:
            sources = lanes ^ (control & 15 if control >> 4 == 0x16 else {0x140: 15, 0x141: 7}[control])
        spare = next(number for number in range(255, 0, -1) if f"v[{number}]" not in repr(instruction))
        words, is_long = host_bytes(address, 16).view(np.uint32).copy(), instruction.size() == 12
        # The long form names a plain register instead. The short form shuffles still, but moves nothing.
        words[1] = words[1] & 0xFFFFFE00 | FIRST_VECTOR + spare if is_long else words[1] & 0xFFFE0000 | 0xE400 | spare
        unshuffled, register = self._compiled(words.ctypes.data), field(instruction, "vsrc0") & 255

        def step(wave):
            kept, readable = wave.vectors[spare].copy(), wave.mask() | bool(instruction.fi)
            wave.vectors[spare] = np.where(readable, wave.vectors[register], 0)[sources]
            wave.counter[0] = words.ctypes.data  # a compiled instruction reads its own fields there
            unshuffled(wave)
            wave.vectors[spare], wave.counter[0] = kept, address + instruction.size()

        return step
