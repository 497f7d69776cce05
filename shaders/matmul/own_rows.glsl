// The part of matmul_direct.comp that narrows a few rows of x into shared memory, with their prologue.
#include "matmul/row_peaks.glsl"

const uint OWN_SLOTS = OWN_STEPS * SHARE_PIECES * 4, OWN_LOADS = (OWN_SLOTS + ROW_THREADS - 1) / ROW_THREADS;
const int SHIFT_BIAS = 256;  // makes every shift positive

shared uvec4 ownX[OWN_SLOTS * OWN_ROWS + 1];
shared vec3 subgroupSquares[THREADS / LANES];

DensePiece ownPieces[OWN_LOADS + 1], prologuePieces[OWN_LOADS + 1];
float ownScales[OWN_LOADS + 1];
Eight ownValues[OWN_LOADS + 1];

void fetchOwnRows() {
    Address row = givenRow(peakRow(), X_TYPE);
    uint end = ceilDiv(tile.kEnd, 8);
    UNROLL for (uint load = 0; load < OWN_LOADS; load++) {
        uint slot = load * ROW_THREADS + peakLane(), turn = firstTurn + slot / K_LANES / SHARE_PIECES;
        uint piece = pieceOfShare(turn / STEP_TURNS, quadOf(turn, slot % K_LANES), slot / K_LANES % SHARE_PIECES);
        ownPieces[load] = fetchOrZero(row, piece, end, X_TYPE);
        ownScales[load] = givenScale(peakRow(), piece * 8);
#ifndef SCALED
        if (PROLOGUE != NO_PROLOGUE) prologuePieces[load] = fetchOrZero(prologueOf(row), piece, end, PROLOGUE_TYPE);
#endif
    }
}

// Returns the power of two by which this invocation must scale its x, so that the norm's weights keep it in range.
int shareSquares() {
    vec3 sums = vec3(0);
    UNROLL for (uint load = 0; load < OWN_LOADS; load++) sums += squareSums(widenEight(ownPieces[load], X_TYPE));
    int power = sums.x < 1e-30 ? 100 : sums.x > 1e30 ? -80 : 0;
    sums = subgroupAdd(sums);
    if (subgroupElect()) subgroupSquares[gl_SubgroupID] = sums;
    return power;
}

// Needs a barrier after shareSquares.
Norm ownNorm() {
    vec3 sums = vec3(0);
    UNROLL for (uint i = 0; i < ROW_THREADS / LANES; i++)
        sums += subgroupSquares[peakRow() * (ROW_THREADS / LANES) + i];
    return normOf(sums / float(K), uintBitsToFloat(EPS_BITS));
}

// Those of a norm still lack its factors.
Eight withPrologue(uint load, float gain) {
    Eight values = widenEight(ownPieces[load], X_TYPE);
    if (PROLOGUE == NO_PROLOGUE) return values * ownScales[load];
    Eight operand = widenEight(prologuePieces[load], PROLOGUE_TYPE);
    if (PROLOGUE == GATE) return gated(operand, values);
    precise Eight inRange = amplified(values, gain);
    return matrixCompMult(inRange, operand);
}

void narrowOwnRows() {
    int power = PROLOGUE == RMS_NORM ? shareSquares() : 0;
    float peak = 0;
    UNROLL for (uint load = 0; load < OWN_LOADS; load++) {
        ownValues[load] = withPrologue(load, powerOfTwo(power));
        peak = max(peak, peakOf(ownValues[load]));
    }
    int ownShift = shiftOf(exponentOf(peak)) - power;
    int shift = int(rowExponent(uint(ownShift + SHIFT_BIAS))) - SHIFT_BIAS;
    float gain = unscale(1, -shift - power);
    if (PROLOGUE == RMS_NORM) {
        // Its powers of two join the shift, and what is left is under 1, so that the peak stays in range.
        Norm norm = ownNorm();
        int rootPower = int(exponentOf(norm.root)) - 126;
        gain *= norm.root * powerOfTwo(-rootPower);
        shift += rootPower + int(exponentOf(norm.gain * norm.after)) - 127;
    }
    if (peakLane() == 0) xShifts[peakRow()] = shift;
    UNROLL for (uint load = 0; load < OWN_LOADS; load++) {
        uint slot = load * ROW_THREADS + peakLane();
        uvec4 words = packEight(amplified(ownValues[load], gain));
        if (slot < OWN_SLOTS) ownX[(slot / K_LANES * OWN_ROWS + peakRow()) * K_LANES + slot % K_LANES] = words;
    }
    barrier();
}
