// For kernels that multiply in float16: the scaling of a tile's rows (exponents.glsl), and its undoing.

shared int xShifts[TILE_M], wShifts[TILE_N];

#ifdef SHORT_SUMS
const uint SPARE_POWERS = 2;  // so that the 32 products of a chunk add up to 2^15 at most
#else
const uint SPARE_POWERS = 0;
#endif

uint weightExponent(uint j) {
    return WEIGHTS_SCALED ? uint(Bytes(p.wExponents).at[wRowOf(j)]) + SPARE_POWERS : UNSCALED;
}

// Both need a barrier before the sums are finished.
void loadWeightShifts() {
    for (uint j = gl_LocalInvocationIndex; j < TILE_N; j += THREADS) wShifts[j] = shiftOf(weightExponent(j));
}

void loadActivationShifts() {
    [[dont_unroll]] for (uint i = gl_LocalInvocationIndex; i < tile.rows; i += THREADS)
        xShifts[i] = shiftOf(X_EXPONENT(i));
}

void finishScaledFour(uint i, uint j, vec4 sums) {
    if (i >= tile.rows) return;
    finishTileFour(i, j, sums, xShifts[i] + ivec4(wShifts[j], wShifts[j + 1], wShifts[j + 2], wShifts[j + 3]));
}
