// Turns one format's bits into weights. docs/formats.md describes the fields, and what a format file defines.
#include "lib/codes.glsl"

// The bits that one piece (eight weights) needs. `low` and `high` are the words that hold it.
struct Piece { uint low, high, side, block; };
// A chunk is four pieces: 32 weights of one row.
struct Chunk { uvec4 low, high; uint side, block; };

// Reading a GGUF block, whose start is aligned to one byte only.
uint byteAt(Bytes block, uint at) { return uint(block.at[at]); }
uint shortAt(Bytes block, uint at) { return byteAt(block, at) | byteAt(block, at + 1) << 8; }
uint wordAt(Bytes block, uint at) { return shortAt(block, at) | shortAt(block, at + 2) << 16; }

// Field `i` of an array that GGUF stores in stripes: `stripe` bytes give their lowest `width` bits to the first
// `stripe` fields, their next bits to the next ones, and so on.
uint stripedField(Bytes block, uint start, uint stripe, uint width, uint i) {
    uint perStripe = stripe * 8 / width;
    return bitsOf(byteAt(block, start + i / perStripe * stripe + i % stripe), i % perStripe / stripe * width, width);
}

#if TABLE_WORDS > 0
shared uint table[TABLE_WORDS];
#endif

// Whether a subgroup multiplies each weight that it decodes by many rows of x.
#ifndef TALL_PARTS
#define TALL_PARTS false
#endif

const uint LOW_BITS = LOW_BYTES / 4, HIGH_BITS = HIGH_BYTES / 4, CODE_BITS = LOW_BITS + HIGH_BITS;

#include "format.glsl"

// `levels` sees only the low and high words, so codes that spill into the side field move to spare bits of `high`.
Piece gatherCodes(Piece bits, uint piece) {
#ifdef CODES_IN_SIDE
    bits.high = highWithSide(bits, piece);
#endif
    return bits;
}

Piece pieceOf(Chunk chunk, uint piece) {
    uint low = chunk.low[wordOfPiece(piece, LOW_BYTES)], high = chunk.high[wordOfPiece(piece, HIGH_BYTES)];
    return gatherCodes(Piece(low, high, chunk.side, chunk.block), piece);
}

#ifndef CUSTOM_PIECES
uvec2 ggufPiece(Bytes block, uint piece) {
    uvec2 words = uvec2(0);
    UNROLL for (uint i = 0; i < 8; i++)
        words |= placeCode(ggufCode(block, piece * 8 + i), uvec2(LOW_BITS, HIGH_BITS), piece % 4, i);
    return words;
}
#endif

// Centred codes halve the error that rounding the scale to float16 causes.
#if defined(HAS_OFFSET) && defined(HALF_MATH)
const float CENTRE = float(1 << (CODE_BITS - 1));
#else
const float CENTRE = 0;
#endif

#ifdef CODE_ZERO
Pair levels(Piece bits, uint piece, uint pair) {
    return codePair(uvec2(bits.low, bits.high), uvec2(LOW_BITS, HIGH_BITS), piece, pair, CODE_ZERO + CENTRE);
}
#endif

// The scale and offset that turn a piece's levels into weights times `gain`, and the level's zero if that varies.
// Pieces 2i and 2i + 1 share theirs.
#ifdef HAS_ZERO
struct Line { Pair terms; float zero; };
#else
#define Line Pair
#endif

// Whether a scale can come near the ends of float32's range. One that was float16 cannot.
#ifndef WIDE_SCALES
#define WIDE_SCALES false
#endif

#ifndef HAS_OFFSET
float gainedScale(Piece bits, uint piece, float gain) {
    return WIDE_SCALES ? amplified(scale(bits, piece), gain) : scale(bits, piece) * gain;
}
#endif

Line lineOf(Piece bits, uint piece, float gain) {
#if defined(HAS_ZERO)
    return Line(Pair(gainedScale(bits, piece, gain) * vec2(1, -zeroParts(bits).y)), zeroParts(bits).x);
#elif defined(HAS_OFFSET)
    vec2 line = scaleAndOffset(bits, piece) * gain;
    return Pair(line.x, line.y + CENTRE * line.x);
#else
    return Pair(gainedScale(bits, piece, gain), 0);
#endif
}

// Weights 2 * pair and 2 * pair + 1 of a piece.
Pair decodePair(Piece bits, uint piece, uint pair, Line line) {
#if defined(HAS_ZERO)
    return fma(levels(bits, piece, pair, line.zero), line.terms.xx, line.terms.yy);
#elif defined(HAS_OFFSET)
    return fma(levels(bits, piece, pair), line.xx, line.yy);
#else
    return levels(bits, piece, pair) * line.xx;
#endif
}

// Every kernel calls this once, in uniform control flow, before it decodes.
void loadTable() {
#if TABLE_WORDS > 0
    for (uint i = gl_LocalInvocationIndex; i < TABLE_WORDS; i += THREADS) table[i] = tableWord(i);
    barrier();
#endif
}
