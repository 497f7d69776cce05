// The header of Q4_K and Q5_K: float16 d and dmin, then 6-bit s and m for each 32 weights, in 12 bytes.
// weight = d * s * code - dmin * m
#define CODE_ZERO 0
#define HAS_OFFSET

// `which` is 0 for s and 1 for m. The last four chunks borrow the top bits of the first four's bytes.
uint sixBitField(Bytes block, uint chunk, uint which) {
    uint own = byteAt(block, 4 + 4 * which + chunk % 4);
    return chunk < 4 ? own & 63 : bitsOf(byteAt(block, 12 + chunk % 4), 4 * which, 4) | (own >> 6) << 4;
}

uint ggufSide(Bytes block, uint chunk) { return sixBitField(block, chunk, 0) | sixBitField(block, chunk, 1) << 8; }
uint ggufBlock(Bytes block) { return wordAt(block, 0); }

vec2 scaleAndOffset(Piece bits, uint piece) {
    return widenHalves(bits.block) * vec2(bits.side & 255, -float(bits.side >> 8));
}
