// A chunk of 32 floats as signed bytes with one scale, which takes the largest to 127.

// Added to a small integer, this leaves it in the mantissa. Conversions between integers and floats are much slower.
const float MANTISSA_ZERO = 12582912;

// A size is a float's bits without the sign, by which a NaN is the largest.
uint sizeOfValue(float value) { return floatBitsToUint(value) & ~SIGN_BIT; }

// Its last two bits are zero, so that its product with MANTISSA_ZERO is exact.
float chunkScale(uint size) { return uintBitsToFloat(floatBitsToUint(uintBitsToFloat(size) * (1.0 / 127)) & ~3u); }

// With 128 added no byte is negative, so shifts and sums join them. The rest of each float's bits is known.
uint fourBytes(vec4 values, float gain) {
    uvec4 bits = floatBitsToUint(fma(values, vec4(gain), vec4(MANTISSA_ZERO + 128)));
    uint joined = bits.x + (bits.y << 8) + (bits.z << 16) + (bits.w << 24);
    return (joined - floatBitsToUint(MANTISSA_ZERO) * 0x101u) ^ 0x80808080u;
}

uvec2 pieceBytes(Eight values, uint size) {
    float gain = 127 / max(uintBitsToFloat(size), 1e-30);
    return uvec2(fourBytes(values[0], gain), fourBytes(values[1], gain));
}
