#version 460
// Copies floats whose neighbours in the source are far apart in the target. An invocation turns a block of 8 by 8 in
// its registers, so that every access is a whole piece.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "rowwise/piece_bits.glsl"

layout(constant_id = 1) const uint SOURCE_TYPE = F32;
layout(constant_id = 2) const uint TARGET_TYPE = F32;

// The axes are the source's innermost and the target's innermost, both counted in pieces, and then two others.
layout(push_constant) uniform Arguments {
    Address source, target;
    uvec4 counts;
    ivec4 sourceStrides, targetStrides;  // in elements
} p;

Address placeIn(Address array, ivec4 strides, uvec4 at, uint type) {
    i64vec4 distances = i64vec4(at) * strides;
    return array + Address((distances.x + distances.y + distances.z + distances.w) * sizeOf(type));
}

uint elementOf(DensePiece piece, uint i) {
    uint bits = bitsOfPiece(piece, i, SOURCE_TYPE);
    return SOURCE_TYPE == TARGET_TYPE ? bits : narrow(widen(bits, SOURCE_TYPE), TARGET_TYPE);
}

void main() {
    // Thirty-two neighbours take 4 by 8 blocks, and a workgroup 16 by 8.
    uint me = gl_LocalInvocationIndex, rest = groupIndex();
    uint column = takeDigit(rest, ceilDiv(p.counts.x, THREADS / 8)) * (THREADS / 8) + me / 32 * 4 + me % 4;
    uint row = takeDigit(rest, ceilDiv(p.counts.y, 8)) * 8 + me / 4 % 8, inner = takeDigit(rest, p.counts.z);
    if (column >= p.counts.x || row >= p.counts.y || rest >= p.counts.w) return;
    uvec4 at = uvec4(8 * column, 8 * row, inner, rest);
    Address source = placeIn(p.source, p.sourceStrides, at, SOURCE_TYPE);
    Address target = placeIn(p.target, p.targetStrides, at, TARGET_TYPE);
    DensePiece pieces[8];
    UNROLL for (uint i = 0; i < 8; i++)
        pieces[i] = fetchDense(placeIn(source, p.sourceStrides, uvec4(0, i, 0, 0), SOURCE_TYPE), 0, SOURCE_TYPE);
    UNROLL for (uint j = 0; j < 8; j++) {
        uint bits[8];
        UNROLL for (uint i = 0; i < 8; i++) bits[i] = elementOf(pieces[i], j);
        Address line = placeIn(target, p.targetStrides, uvec4(j, 0, 0, 0), TARGET_TYPE);
        storeDense(line, pieceOfBits(bits, TARGET_TYPE), TARGET_TYPE);
    }
}
