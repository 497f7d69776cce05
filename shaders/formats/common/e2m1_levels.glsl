// 4-bit floats: a sign, two exponent bits and one mantissa bit. The levels are doubled, to 0, 1, 2, 3, 4, 6, 8, 12.

Pair levels(Piece bits, uint piece, uint pair) {
    // At the bottom of float16's exponent the same three bits mean the same number, times 2^-14.
    uint sizes = moveBits(bits.low, 4 * pair, 9) & 0x0E000E00u, signs = (bits.low << (12 - 4 * pair)) & 0x80008000u;
    return enlargedHalves(sizes | signs, Pair(32768));
}
