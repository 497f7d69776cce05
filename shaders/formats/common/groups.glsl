// Weights from `from_groups`: weight = scale * (code - zero). A host block is the scale, the zero, and then the codes,
// low bits first. Both numbers are float16, or both float32.
#define HAS_ZERO

layout(constant_id = 12) const uint BLOCK_WEIGHTS = 128;  // longer than any row, for a whole row
layout(constant_id = 13) const uint BLOCK_BYTES = 4;
#define WIDE_SCALES (BLOCK_BYTES == 8)
#define GGUF_BYTES (BLOCK_BYTES + min(BLOCK_WEIGHTS, p.k) / 8 * CODE_BITS)

uint ggufCode(Bytes block, uint i) {
#if LOW_BYTES + HIGH_BYTES == 12
    uint bytes = byteAt(block, BLOCK_BYTES + i * 3 / 8) | byteAt(block, BLOCK_BYTES + (i * 3 + 2) / 8) << 8;
    return bitsOf(bytes, i * 3 % 8, 3);
#else
    return bitsOf(byteAt(block, BLOCK_BYTES + i / (8 / CODE_BITS)), i * CODE_BITS % 8, CODE_BITS);
#endif
}

// On the device, the second word of a block's field takes the place of the side field.
uint ggufBlock(Bytes block) { return wordAt(block, 0); }
uint ggufSide(Bytes block, uint chunk) { return BLOCK_BYTES == 8 ? wordAt(block, 4) : 0; }

float scale(Piece bits, uint piece) {
    return BLOCK_BYTES == 8 ? uintBitsToFloat(bits.block) : widenHalves(bits.block).x;
}

// The code nearest the zero, which can be subtracted exactly, and what remains of the zero.
vec2 zeroParts(Piece bits) {
    float zero = BLOCK_BYTES == 8 ? uintBitsToFloat(bits.side) : widenHalves(bits.block).y;
    float code = clamp(roundEven(zero), 0, (1 << CODE_BITS) - 1);
    return vec2(code, zero - code);
}
