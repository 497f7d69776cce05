#version 460
// y = a / sqrt(mean(a^2) + eps) * b + residual, for each row.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, y, residual;  // the last has y's strides
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
    float eps;
} p;

#include "rowwise/views.glsl"

layout(constant_id = 2) const uint HELD = 1;  // pieces that stay in an invocation's registers; others are read twice
layout(constant_id = 3) const uint RESIDUAL_TYPE = ABSENT;
layout(constant_id = 4) const bool RESIDUAL_ALIGNED = false;

#define Reduced vec3

Reduced combine(Reduced left, Reduced right) { return left + right; }

#include "rowwise/row_reduce.glsl"

uint ownPiece(uint turn) { return rowLane() + turn * ROW_THREADS; }

// With no branch round a load, they all start at once.
Eight heldPiece(View view, uint turn) {
    if (!(view.aligned && WHOLE_PIECES)) return readPiece(view, ownPiece(turn));
    return loadEight(view.start, min(ownPiece(turn), rowPieces() - 1), view.type);
}

View residual;

Eight residualPiece(uint turn) { return RESIDUAL_TYPE == ABSENT ? Eight(0) : heldPiece(residual, turn); }

void finishPiece(uint piece, Eight values, Eight added) {
    writePiece(y, piece, RESIDUAL_TYPE == ABSENT ? values : values + added);
}

void main() {
    bool exists = findRow(rowIndex());
    Address start = p.residual + (y.start - p.y) / sizeOf(Y_TYPE) * sizeOf(RESIDUAL_TYPE);
    residual = View(start, 1, RESIDUAL_TYPE, RESIDUAL_ALIGNED);
    Eight held[HELD], firstWeights = heldPiece(b, 0), firstAdded = residualPiece(0);
    UNROLL for (uint turn = 0; turn < HELD; turn++) held[turn] = heldPiece(a, turn);
    Reduced sums = vec3(0);
    UNROLL for (uint turn = 0; turn < HELD; turn++) sums += ownPiece(turn) < rowPieces() ? squareSums(held[turn]) : vec3(0);
    for (uint piece = ownPiece(HELD); piece < rowPieces(); piece += ROW_THREADS) sums += squareSums(readPiece(a, piece));
    Norm norm = normOf(reduceRow(sums) / float(p.counts.x), p.eps);
    if (!exists) return;

    UNROLL for (uint turn = 0; turn < HELD; turn++)
        finishPiece(ownPiece(turn), normalized(held[turn], turn == 0 ? firstWeights : heldPiece(b, turn), norm),
                    turn == 0 ? firstAdded : residualPiece(turn));
    for (uint turn = HELD; ownPiece(turn) < rowPieces(); turn++)
        finishPiece(ownPiece(turn), normalized(heldPiece(a, turn), heldPiece(b, turn), norm), residualPiece(turn));
}
