// The sixteen uneven levels that IQ4_NL and IQ4_XS index. A table this small has no bank conflicts.

uint tableWord(uint i) {
    const float LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return packHalf2x16(vec2(LEVELS[i], 0));
}

Pair levels(Piece bits, uint piece, uint pair) {
    return halves(table[bitsOf(bits.low, 4 * pair, 4)] + table[bitsOf(bits.low, 16 + 4 * pair, 4)] * 65536);
}
