// IQ1_S and IQ1_M: an 11-bit index picks eight values of -1, 0 or 1, and all eight move up or down by 1/8.
// `low` has the bottom byte of each piece's index. A table word holds two entries of 2-bit codes, in alternate bytes.
#define CUSTOM_PIECES

Pair iq1Levels(Piece bits, uint piece, uint pair, uint indexTop, uint movesUp) {
    uint entry = table[bitsOf(bits.low, 8 * piece + 1, 7) | indexTop << 7] >> bitsOf(bits.low, 8 * piece, 1) * 8;
    // From bit 4 up, the mantissa has room below a code for eighths, so one exact subtraction gives the level.
    uint at = 4 + pair % 2 * 2, codes = (pair < 2 ? entry << 4 : entry) & inBothHalves(3u << at);
    return integerPair(codes | movesUp * inBothHalves(1u << (at - 2)), at, 1.125);
}
