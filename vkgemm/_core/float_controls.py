"""Asks a driver to keep subnormals, infinities, NaN and the sign of zero, where it offers to (SPV_KHR_float_controls).

The modes differ from device to device, so they are added to a module as its pipeline is made.
"""

import struct
from collections.abc import Sequence

# The capability and the execution mode of each control.
CONTROLS = {"DenormPreserve": (4464, 4459), "SignedZeroInfNanPreserve": (4466, 4461)}
OP_ENTRY_POINT, OP_EXECUTION_MODE, OP_CAPABILITY = 15, 16, 17
HEADER_BYTES = 20
INDEPENDENT_32, ALL_INDEPENDENT = 0, 1  # VkShaderFloatControlsIndependence


def declarable(offered: set[tuple[str, int]], independence: int) -> tuple[tuple[str, int], ...]:
    """Of the (control, width) pairs that a device offers. Some drivers keep subnormals for several widths or none."""
    tied = {ALL_INDEPENDENT: set(), INDEPENDENT_32: {16, 64}}.get(independence, {16, 32, 64})
    tied_controls = {("DenormPreserve", width) for width in tied}
    wanted = {(name, width) for name, width in offered if width != 64} - tied_controls
    if ("DenormPreserve", 16) not in offered:  # such as Polaris, whose quick multiply-add cannot keep float32's
        wanted.discard(("DenormPreserve", 32))
    return tuple(sorted(wanted | tied_controls if tied_controls <= offered else wanted))


def with_float_controls(module: bytes, controls: Sequence[tuple[str, int]]) -> bytes:
    at, opcode = HEADER_BYTES, 0
    while opcode != OP_ENTRY_POINT:
        opcode, length, _, entry_point = struct.unpack_from("<HHII", module, at)
        at += 4 * length
    capabilities = (struct.pack("<HHI", OP_CAPABILITY, 2, CONTROLS[name][0]) for name in dict(controls))
    modes = (
        struct.pack("<HHIII", OP_EXECUTION_MODE, 4, entry_point, CONTROLS[name][1], width) for name, width in controls
    )
    return b"".join((module[:HEADER_BYTES], *capabilities, module[HEADER_BYTES:at], *modes, module[at:]))
