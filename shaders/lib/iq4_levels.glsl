// The levels of IQ4_NL and IQ4_XS, through the table in shared memory.

uint tableWord(uint i) { return packHalf2x16(vec2(iq4Level(i), 0)); }

Pair levels(Piece bits, uint piece, uint pair) { return TABLE_PAIR(table, bits.low, pair); }
