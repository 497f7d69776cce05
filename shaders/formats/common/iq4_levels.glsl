// The levels of IQ4_NL and IQ4_XS, through the table in shared memory. Reading both of a pair at once takes fewer
// instructions, but meets bank conflicts. That pays only in tall parts, whose products compete for the instructions.

uint tableWord(uint i) {
    if (TALL_PARTS) return packHalf2x16(vec2(iq4Level(i % 16), iq4Level(i / 16)));
    return i < 16 ? packHalf2x16(vec2(iq4Level(i), 0)) : 0;
}

Pair levels(Piece bits, uint piece, uint pair) {
    if (!TALL_PARTS) return TABLE_PAIR(table, bits.low, pair);
    // Each byte gets a pair's two codes, which lie half a word apart.
    uint codes = bits.low >> pair % 2 * 4, pairs = (codes & 0x0F0Fu) | (codes >> 12 & 0xF0F0u);
    return halves(table[bitsOf(pairs, pair / 2 * 8, 8)]);
}
