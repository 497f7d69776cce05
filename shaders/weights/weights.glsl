// One way to read weights, dense, float8 or quantized. A kernel reads either
//   - any one piece:       fetchPiece, then decodePiece with its place (0 to 3) in the chunk; or
//   - a row step by step:  four lanes (a quad) each fetchShare, then decodeShare for each of its SHARE_PIECES.
// Past the end of a row both give weights that a zero activation cancels.

#ifdef DENSE

#include "weights/paired_loads.glsl"

layout(constant_id = 10) const uint W_TYPE = F16;
layout(constant_id = 11) const uint SHARE_PIECES = 4;

struct Row { Address start; uint k; };
#define Piece DensePiece
struct Share { DensePiece pieces[4]; };
#ifdef SHORT_SUMS
const bool WEIGHTS_SCALED = true;
#else
const bool WEIGHTS_SCALED = W_TYPE != F16;
#endif

void loadTable() {}

Row weightRow(Address weights, uint row, uint stride, uint k) {
    return Row(rowAddress(weights, row, stride, W_TYPE), k);
}

Row bandsBelow(Row row, uint bands, uint stride) { return weightRow(row.start, bands * 8, stride, row.k); }

Piece fetchPiece(Row row, uint piece) {
    return piece * 8 < row.k ? fetchDense(row.start, piece, W_TYPE) : ZERO_PIECE;
}

uint pieceOfShare(uint step, uint quad, uint i) {
    return PAIRED ? (step * SHARE_PIECES + i / 2 * 2) * 4 + quad * 2 + i % 2 : (step * SHARE_PIECES + i) * 4 + quad;
}

Share fetchShare(Row row, uint step, uint quad) {
    Share share;
    bool whole = row.k % (32 * SHARE_PIECES) == 0;
    UNROLL for (uint i = 0; i < SHARE_PIECES; i++) {
        uint piece = pieceOfShare(step, quad, swappedLoad(i));
        share.pieces[i] = whole || piece * 8 < row.k ? fetchDense(row.start, piece, W_TYPE) : ZERO_PIECE;
    }
    return share;
}

#ifdef HALF_MATH
#define Decoded uvec4
// In a row that is under 2^-98, each bfloat16 is also a float16 that is 2^112 times as large, three bits to the left.
// In other rows the subnormals are too small to count.
uvec4 narrowedBfloats(uvec4 words, float gain) {
    uvec4 shifted = (words << 3 & 0x7FF87FF8u) | (words & 0x80008000u);
    float16_t restOfGain = float16_t(gain * powerOfTwo(-112));
    UNROLL for (uint i = 0; i < 4; i++) shifted[i] = packFloat2x16(unpackFloat2x16(shifted[i]) * restOfGain);
    return mix(packEight(widenEight(Piece(words, words), BF16) * gain), shifted, bvec4(gain >= gainOf(28)));
}

// Whether `rebiasedBfloats` can serve a row: as float16, none of its bits are NaN, and its least is no subnormal.
bool canRebias(uint exponent) { return PEAK_POWER == 14 && W_TYPE == BF16 && exponent >= 40 && exponent < 248; }

// The same in three instructions a pair where that takes ten, since a gain only moves the exponents. Those that would
// fall below zero are raised first, by comparing their bits as float16. So what is 2^29 times under the peak is lost.
uvec4 rebiasedBfloats(uvec4 words, float gain) {
    uint least = (239 - exponentOf(gain)) * 0x800080u;
    uvec4 sizes;
    UNROLL for (uint i = 0; i < 4; i++) sizes[i] = packFloat2x16(max(abs(unpackFloat2x16(words[i])), unpackFloat2x16(least)));
    return (sizes * 8 - least * 8) | (words & 0x80008000u);
}

bool rebiases = false;  // a kernel sets it round a copy of its whole loop: a branch inside would cost a third

Decoded decodePiece(Piece bits, uint piece, float gain) {
    if (!WEIGHTS_SCALED) return bits.front;
    if (rebiases) return rebiasedBfloats(bits.front, gain);
    if (W_TYPE == BF16) return narrowedBfloats(bits.front, gain);
    return packEight(W_TYPE == F16 ? widenEight(bits, F16) * gain : amplified(widenEight(bits, W_TYPE), gain));
}
#else
#define Decoded Eight
Decoded decodePiece(Piece bits, uint piece, float gain) { return amplified(widenEight(bits, W_TYPE), gain); }
#endif

Piece pieceOf(Share share, uint i) {
    return Piece(unswapped(share.pieces[i].front, share.pieces[PAIRED ? i ^ 1 : i].front), share.pieces[i].back);
}

#elif defined(FLOAT8)

#include "weights/float8_weights.glsl"

#else

#define QUANTIZED
#include "weights/decode.glsl"
#include "weights/planes.glsl"

const uint SHARE_PIECES = 4;
#define Share Chunk
const bool WEIGHTS_SCALED = true;

Row weightRow(Address weights, uint row, uint stride, uint k) { return quantizedRow(weights, row, k); }

Row bandsBelow(Row row, uint bands, uint stride) {
    return Row(row.band + uint64_t(bands) * bandBytes(row.k), row.inBand, row.k);
}

Piece fetchPiece(Row row, uint piece) { return loadPiece(row, min(piece / 4, row.k / 32 - 1), piece % 4); }

uint pieceOfShare(uint step, uint quad, uint i) { return (step * 4 + quad) * 4 + i; }

Share fetchShare(Row row, uint step, uint quad) {
    uint chunk = step * 4 + quad;
    return loadChunk(row, WHOLE_TILES || row.k % 128 == 0 ? chunk : min(chunk, row.k / 32 - 1));
}

#ifdef HALF_WEIGHTS
#define Decoded uvec4
Decoded decodePiece(Piece bits, uint piece, float gain) {
    Line line = lineOf(bits, piece, gain);
    return uvec4(packFloat2x16(decodePair(bits, piece, 0, line)), packFloat2x16(decodePair(bits, piece, 1, line)),
                 packFloat2x16(decodePair(bits, piece, 2, line)), packFloat2x16(decodePair(bits, piece, 3, line)));
}
#else
#define Decoded Eight
Decoded decodePiece(Piece bits, uint piece, float gain) {
    Line line = lineOf(bits, piece, gain);
    return Eight(decodePair(bits, piece, 0, line), decodePair(bits, piece, 1, line),
                 decodePair(bits, piece, 2, line), decodePair(bits, piece, 3, line));
}
#endif

#endif

#define decodeShare(share, i, gain) decodePiece(pieceOf(share, i), i, gain)

const uint STEP_WEIGHTS = 32 * SHARE_PIECES;
