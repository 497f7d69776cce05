// Turns one format's bits into weights. docs/formats.md describes the fields, and what a format file defines.

// The bits that one piece (eight weights) needs. `low` and `high` are the words that hold it.
struct Piece { uint low, high, side, block; };
// A chunk is four pieces: 32 weights of one row.
struct Chunk { uvec4 low, high; uint side, block; };

uint wordOfPiece(uint piece, uint fieldBytes) { return piece * (fieldBytes / 4) / 4; }

Piece pieceOf(Chunk chunk, uint piece) {
    return Piece(chunk.low[wordOfPiece(piece, LOW_BYTES)], chunk.high[wordOfPiece(piece, HIGH_BYTES)],
                 chunk.side, chunk.block);
}

#ifdef HALF_MATH
#define Pair f16vec2
Pair halves(uint bits) { return unpackFloat2x16(bits); }
#else
#define Pair vec2
Pair halves(uint bits) { return unpackHalf2x16(bits); }
#endif

uint inBothHalves(uint bits) { return bits * 0x00010001u; }

uint moveBits(uint word, uint from, uint to) { return from >= to ? word >> (from - to) : word << (to - from); }

// Two integers, at bit `at` of each half word, less `zero`. Putting them in the mantissa of a float16 whose unit
// is that bit is far cheaper than a conversion.
Pair integerPair(uint bits, uint at, float zero) {
    // A zero that the compiler cannot see keeps this constant in a register, so that `&` and `|` fuse.
    uint exponentBits = inBothHalves((25 - at) << 10) + (gl_NumWorkGroups.z >> 20);
    return halves(bits | exponentBits) - Pair(float(1024 >> at) + zero);
}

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

// By default a weight is an integer code, split over the two fields, with neighbours in the two halves of a word.
const uint LOW_BITS = LOW_BYTES / 4, HIGH_BITS = HIGH_BYTES / 4;

uint codeAt(uint width, uint piece, uint pair) { return (piece * 4 + pair) * width % 16; }

Pair codePair(Piece bits, uint piece, uint pair, float zero) {
    uint lowAt = codeAt(LOW_BITS, piece, pair);
    // A code that already lies inside the mantissa needs no shift of its own.
    uint at = pair * LOW_BITS % 8 + LOW_BITS + HIGH_BITS <= 10 ? pair * LOW_BITS % 8 : 0;
    uint code = (bits.low >> (lowAt - at)) & inBothHalves(((1u << LOW_BITS) - 1) << at);
    uint highMask = inBothHalves(((1u << HIGH_BITS) - 1) << (at + LOW_BITS));
    code |= moveBits(bits.high, codeAt(HIGH_BITS, piece, pair), at + LOW_BITS) & highMask;
    return integerPair(code, at, zero);
}

#include "format.glsl"

#ifndef CUSTOM_PIECES
uvec2 ggufPiece(Bytes block, uint piece) {
    uvec2 words = uvec2(0);
    UNROLL for (uint i = 0; i < 8; i++) {
        uint code = ggufCode(block, piece * 8 + i), halfAt = i % 2 * 16;
        words.x |= bitsOf(code, 0, LOW_BITS) << (halfAt + codeAt(LOW_BITS, piece % 4, i / 2));
        words.y |= (code >> LOW_BITS) << (halfAt + codeAt(HIGH_BITS, piece % 4, i / 2));
    }
    return words;
}
#endif

// Centred codes halve the error that rounding the scale to float16 causes.
#if defined(HAS_OFFSET) && defined(HALF_MATH)
const float CENTRE = float(1 << (LOW_BITS + HIGH_BITS - 1));
#else
const float CENTRE = 0;
#endif

#ifdef CODE_ZERO
Pair levels(Piece bits, uint piece, uint pair) { return codePair(bits, piece, pair, CODE_ZERO + CENTRE); }
#endif

// The scale and offset that turn a piece's levels into weights times `gain`. Pieces 2i and 2i + 1 share theirs.
Pair lineOf(Piece bits, uint piece, float gain) {
#ifdef HAS_OFFSET
    vec2 line = scaleAndOffset(bits, piece) * gain;
    return Pair(line.x, line.y + CENTRE * line.x);
#else
    return Pair(scale(bits, piece) * gain, 0);
#endif
}

// Weights 2 * pair and 2 * pair + 1 of a piece.
Pair decodePair(Piece bits, uint piece, uint pair, Pair line) {
#ifdef HAS_OFFSET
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
