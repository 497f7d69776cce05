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

// Levels are exact as float16, so a FACTORED kernel finds them two at a time, and still has float32 weights.
#if defined(HALF_MATH) && !defined(FACTORED)
#define HALF_WEIGHTS
#define Weights f16vec2
#else
#define Weights vec2
#endif

// Centred codes halve the error that rounding the scale to float16 causes.
#if defined(HAS_OFFSET) && defined(HALF_WEIGHTS)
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
struct Line { Weights terms; float zero; };
#define TERMS(line) line.terms
#define LEVELS(bits, piece, pair, line) Weights(levels(bits, piece, pair, line.zero))
#else
#define Line Weights
#define TERMS(line) line
#define LEVELS(bits, piece, pair, line) Weights(levels(bits, piece, pair))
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
    return Line(Weights(gainedScale(bits, piece, gain) * vec2(1, -zeroParts(bits).y)), zeroParts(bits).x);
#elif defined(HAS_OFFSET)
    vec2 line = scaleAndOffset(bits, piece) * gain;
    return Weights(line.x, line.y + CENTRE * line.x);
#else
    return Weights(gainedScale(bits, piece, gain), 0);
#endif
}

// Weights 2 * pair and 2 * pair + 1 of a piece.
Weights decodePair(Piece bits, uint piece, uint pair, Line line) {
#if defined(HAS_ZERO) || defined(HAS_OFFSET)
    return fma(LEVELS(bits, piece, pair, line), TERMS(line).xx, TERMS(line).yy);
#else
    return LEVELS(bits, piece, pair, line) * line.xx;
#endif
}

#ifdef FACTORED
// Adds a piece's product with x to a sum. The scale and offset are applied once, and not to each weight.
float addFactored(Piece bits, uint piece, Eight x, float sum) {
    Line line = lineOf(bits, piece, 1.0);
    vec4 front = vec4(LEVELS(bits, piece, 0, line), LEVELS(bits, piece, 1, line));
    vec4 back = vec4(LEVELS(bits, piece, 2, line), LEVELS(bits, piece, 3, line));
#if defined(HAS_ZERO) || defined(HAS_OFFSET)
    vec4 four = x[0] + x[1];
    sum = fma((four.x + four.y) + (four.z + four.w), TERMS(line).y, sum);
#endif
    return fma(addProducts(back, x[1], addProducts(front, x[0], 0)), TERMS(line).x, sum);
}
#endif

// Every kernel calls this once, in uniform control flow, before it decodes.
void loadTable() {
#if TABLE_WORDS > 0
    for (uint i = gl_LocalInvocationIndex; i < TABLE_WORDS; i += THREADS) table[i] = tableWord(i);
    barrier();
#endif
}
