// IQ2 and IQ3: a codebook gives the sizes of eight or four weights, and each weight has a sign bit.
// An entry is one word, because reads at random places in shared memory conflict and so should be few.
#define CUSTOM_PIECES

uint ggufBlock(Bytes block) { return shortAt(block, 0); }

// d * (2s + 1)
float oddScale(Piece bits, uint s) { return widenHalves(bits.block).x * float(2 * s + 1); }

// IQ2's sizes are 8 plus 0x00, 0x11 or 0x23. Those use only the bits 0x33, so two interleave in a byte.
Pair iq2Sizes(uint entry, uint pair) {
    uint at = pair % 2 * 2;
    return integerPair((entry >> pair / 2 * 8) & inBothHalves(0x33u << at), at, -8);
}

Pair iq3Sizes(uint entry, uint pair) { return integerPair((entry >> pair % 2 * 8) & 0x00FF00FFu, 0, 0); }

// Negates positive sizes by bits 15 and 31 of `signs`.
Pair withSigns(Pair sizes, uint signs) {
#if defined(HALF_MATH) && defined(FOR_AMD_OR_INTEL)  // AMD fuses `&` with `|`, but not with `^`
    return halves(packFloat2x16(sizes) | (signs & 0x80008000u));
#elif defined(HALF_MATH)
    return halves(packFloat2x16(sizes) ^ (signs & 0x80008000u));
#else
    return uintBitsToFloat(floatBitsToUint(sizes) ^ (uvec2(signs << 16, signs) & 0x80000000u));
#endif
}

// From a piece's eight signs in order. A second copy, 15 bits up, serves the odd weights.
uint pairSigns(uint eightSigns, uint pair) {
#ifdef FOR_AMD_OR_INTEL  // whose multiplications take four times as long
    return (eightSigns | eightSigns << 15) << (15 - 2 * pair);
#else
    return eightSigns * 0x8001u << (15 - 2 * pair);
#endif
}

// Some formats store seven signs: the eighth makes the number of negative weights even.
uint withEighthSign(uint sevenSigns) { return sevenSigns + (uint(bitCount(sevenSigns)) << 7); }
