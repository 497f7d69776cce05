#version 460
// y = rms_norm(a) * b * silu(gate), for each row. With GATE_FIRST, y = rms_norm(a * silu(gate)) * b.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, y, gate;
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides, gateStrides;
    float eps;
} p;

#include "rowwise/views.glsl"

layout(constant_id = 2) const bool GATE_FIRST = false;
layout(constant_id = 3) const bool KEEPS_ZEROS = false;  // a row of zeros is padding, whose gate may be NaN
layout(constant_id = 4) const uint GATE_TYPE = F32;
layout(constant_id = 5) const bool GATE_ALIGNED = false;

#define Reduced vec3

Reduced combine(Reduced left, Reduced right) { return left + right; }

#include "rowwise/row_reduce.glsl"

Eight beforeNorm(Eight values, Eight gates) { return GATE_FIRST ? gated(gates, values) : values; }

Eight finished(Eight values, Eight weights, Eight gates, Norm norm) {
    Eight normed = normalized(values, weights, norm);
    return GATE_FIRST ? normed : gated(gates, normed);
}

void main() {
    uint rest = rowIndex();
    bool exists = findRow(rest);
    uint inner = takeDigit(rest, p.counts.y), middle = takeDigit(rest, p.counts.z);
    View gate = rowView(p.gate, p.gateStrides, uvec3(inner, middle, min(rest, p.counts.w - 1)), GATE_TYPE, GATE_ALIGNED);

    // An invocation's first piece stays in its registers. Others are read twice.
    Eight values = readPiece(a, rowLane()), gates = readPiece(gate, rowLane()), weights = readPiece(b, rowLane());
    values = beforeNorm(values, gates);
    Reduced sums = squareSums(values);
    for (uint piece = rowLane() + ROW_THREADS; piece < rowPieces(); piece += ROW_THREADS) {
        sums += squareSums(beforeNorm(readPiece(a, piece), readPiece(gate, piece)));
    }
    sums = reduceRow(sums);
    Norm norm = normOf(sums / float(p.counts.x), p.eps);
    if (!exists) return;

    bool isPadding = KEEPS_ZEROS && floatBitsToUint(sums.x + sums.z) == 0;
    writePiece(y, rowLane(), isPadding ? Eight(0) : finished(values, weights, gates, norm));
    for (uint piece = rowLane() + ROW_THREADS; piece < rowPieces(); piece += ROW_THREADS) {
        gates = readPiece(gate, piece);
        values = finished(beforeNorm(readPiece(a, piece), gates), readPiece(b, piece), gates, norm);
        writePiece(y, piece, isPadding ? Eight(0) : values);
    }
}
