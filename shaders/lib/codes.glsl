// Integer codes as pairs of floats, and where a chunk of 32 codes keeps them. Weights and the KV cache share this.

#ifdef HALF_MATH
#define Pair f16vec2
Pair halves(uint bits) { return unpackFloat2x16(bits); }
#else
#define Pair vec2
Pair halves(uint bits) { return unpackHalf2x16(bits); }
#endif

uint inBothHalves(uint bits) { return bits * 0x00010001u; }

uint moveBits(uint word, uint from, uint to) { return from >= to ? word >> (from - to) : word << (to - from); }

#ifdef FACTORED
// On GCN an instruction reads only one of the registers that lanes share, so the second must be each lane's own.
layout(constant_id = 90) const bool IS_GCN = false;
#define REGISTER_ZERO (HIDDEN_ZERO & (IS_GCN ? gl_LocalInvocationIndex : ~0u))
#else
#define REGISTER_ZERO HIDDEN_ZERO
#endif

// Two integers, at bit `at` of each half word, less `zero`. Putting them in the mantissa of a float16 whose unit
// is that bit is far cheaper than a conversion.
Pair integerPair(uint bits, uint at, float zero) {
    // The hidden zero keeps this constant in a register, so that `&` and `|` fuse.
    uint exponentBits = inBothHalves((25 - at) << 10) + REGISTER_ZERO;
    return halves(bits | exponentBits) - Pair(float(1024 >> at) + zero);
}

// A code is split over a low and a high field, with neighbours in the two halves of a word.
uint codeAt(uint width, uint piece, uint pair) { return (piece * 4 + pair) * width % 16; }

uint wordOfPiece(uint piece, uint fieldBytes) { return piece * (fieldBytes / 4) / 4; }

// Code `i` of a piece, placed in its low and its high word. `widths` are the two fields' bits.
uvec2 placeCode(uint code, uvec2 widths, uint piece, uint i) {
    return uvec2(bitsOf(code, 0, widths.x) << codeAt(widths.x, piece, i / 2),
                 (code >> widths.x) << codeAt(widths.y, piece, i / 2)) << i % 2 * 16;
}

Pair codePair(uvec2 words, uvec2 widths, uint piece, uint pair, float zero) {
    // A code that already lies inside the mantissa needs no shift of its own.
    uint at = pair * widths.x % 8 + widths.x + widths.y <= 10 ? pair * widths.x % 8 : 0;
    uint code = (words.x >> (codeAt(widths.x, piece, pair) - at)) & inBothHalves(((1u << widths.x) - 1) << at);
    uint highMask = inBothHalves(((1u << widths.y) - 1) << (at + widths.x));
    code |= moveBits(words.y, codeAt(widths.y, piece, pair), at + widths.x) & highMask;
    return integerPair(code, at, zero);
}

// Eight-bit codes are not split: a piece's first four go in the low word, and its last four in the high one.
uvec2 placeByte(uint code, uint i) {
    uint bits = code << (i % 2 * 16 + i / 2 % 2 * 8);
    return i < 4 ? uvec2(bits, 0) : uvec2(0, bits);
}

Pair bytePair(uvec2 words, uint pair, float zero) {
    return integerPair(((pair < 2 ? words.x : words.y) >> pair % 2 * 8) & 0x00FF00FFu, 0, zero);
}

// The uneven levels that IQ4_NL and IQ4_XS index.
float iq4Level(uint code) {
    const float LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return LEVELS[code];
}

// From a table of sixteen float16 levels, which is small enough to have no bank conflicts.
#define TABLE_PAIR(table, word, pair) \
    halves(table[bitsOf(word, 4 * pair, 4)] + table[bitsOf(word, 16 + 4 * pair, 4)] * 65536)

// Eight rows form a band, whose planes hold tiles of 8 rows by 4 chunks, so that 32 lanes, four to a row, read
// consecutive slots. The last tile is narrower when the chunks do not divide by four: rows are never padded.
uint slotInBand(uint row, uint chunk, uint chunks, bool wholeTiles) {
    uint first = chunk & ~3u, width = wholeTiles || chunks % 4 == 0 ? 4 : min(4, chunks - first);
    return first * 8 + row * width + chunk % 4;
}

uint loadWordOfPiece(Address plane, uint slot, uint piece, uint fieldBytes) {
    if (fieldBytes < 4) return loadField(plane, slot, fieldBytes).x;
    return Words(plane).at[slot * (fieldBytes / 4) + wordOfPiece(piece, fieldBytes)];
}
