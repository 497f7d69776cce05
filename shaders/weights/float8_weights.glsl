// Float8 weights with their block scales, in the terms of weights.glsl. Rows are zero up to a multiple of 16.
#include "weights/paired_loads.glsl"
#include "matmul/scales.glsl"

layout(constant_id = 10) const uint W_TYPE = E4M3;

struct Row { Address start; uint index, k; };
struct Piece { uvec2 words; float scale; };
struct Share { uvec4 halves[2]; float scale; };
const uint SHARE_PIECES = 4;
const bool WEIGHTS_SCALED = W_SCALING >= ROW_BLOCKS;  // without block scales, float16 holds every value exactly

float weightScale(uint row, uint at);  // matmul.glsl has the scales' address

void loadTable() {}

Row weightRow(Address weights, uint row, uint stride, uint k) {
    return Row(rowAddress(weights, row, stride, W_TYPE), row, k);
}

Row bandsBelow(Row row, uint bands, uint stride) {
    return Row(rowAddress(row.start, bands * 8, stride, W_TYPE), row.index + bands * 8, row.k);
}

Piece fetchPiece(Row row, uint piece) {
    return Piece(piece * 8 < row.k ? Words2(row.start).at[piece] : uvec2(0), weightScale(row.index, piece * 8));
}

// Which sixteen weights of the row a lane's load gives.
uint sixteenOf(uint step, uint quad, uint load) { return step * 8 + (PAIRED ? quad * 2 + load : load * 4 + quad); }

uint pieceOfShare(uint step, uint quad, uint i) { return sixteenOf(step, quad, i / 2) * 2 + i % 2; }

Share fetchShare(Row row, uint step, uint quad) {
    Share share;
    UNROLL for (uint i = 0; i < 2; i++) {
        uint sixteen = sixteenOf(step, quad, swappedLoad(i));
        share.halves[i] = row.k % 128 == 0 || sixteen * 16 < row.k ? Words4(row.start).at[sixteen] : uvec4(0);
    }
    share.scale = weightScale(row.index, step * 128);
    return share;
}

#ifdef HALF_MATH
#define Decoded uvec4
Decoded decodePiece(Piece bits, uint piece, float gain) {
    f16vec2 factor = f16vec2(float8Unit(W_TYPE) * (WEIGHTS_SCALED ? amplified(bits.scale, gain) : 1));
    uvec4 words = uvec4(bits.words.x << 8, bits.words.x, bits.words.y << 8, bits.words.y);
    UNROLL for (uint i = 0; i < 4; i++)
        words[i] = packFloat2x16(enlargedHalves(float8Halves(words[i], W_TYPE), factor));
    return words;
}
#else
#define Decoded Eight
Decoded decodePiece(Piece bits, uint piece, float gain) {
    return Eight(widenFloat8(bits.words.x, W_TYPE), widenFloat8(bits.words.y, W_TYPE)) * amplified(bits.scale, gain);
}
#endif

Piece pieceOf(Share share, uint i) {
    uvec4 words = unswapped(share.halves[i / 2], share.halves[1 - i / 2]);
    return Piece(i % 2 == 0 ? words.xy : words.zw, share.scale);
}
