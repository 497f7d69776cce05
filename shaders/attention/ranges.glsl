// Operands that may be outside the range of a kernel's arithmetic are scaled into it (lib/exponents.glsl): each query
// and each tile of keys by its own peak, and values by the highest peak so far, so that no pass is needed beforehand.

const bool WIDE_K = K_TYPE == F32 || K_TYPE == BF16, WIDE_V = V_TYPE == F32 || V_TYPE == BF16;
#ifdef HALF_MATH
const bool K_SCALED = K_TYPE != F16, V_SCALED = V_TYPE != F16;
#else
const bool K_SCALED = WIDE_K, V_SCALED = WIDE_V;
#endif
const bool KV_SCALED = K_SCALED || V_SCALED;

const uint NO_VALUES = V_SCALED ? 0 : UNSCALED;  // their exponent before the first
uint kExponent = UNSCALED, highestKExponent = 0, vExponent = NO_VALUES;

// Takes a tile's exponents. Returns the factor by which the weighted sums so far must shrink, to match its values.
float adoptExponents(uvec2 exponents) {
    if (K_SCALED) kExponent = exponents.x;
    if (K_SCALED) highestKExponent = max(highestKExponent, kExponent);
    if (!V_SCALED) return 1;
    int earlierShift = shiftOf(vExponent);
    vExponent = max(vExponent, exponents.y);
    return unscale(1, earlierShift - shiftOf(vExponent));
}

// Where nothing is added to scores, the scale can wait for the exponential, whose multiplication is needed anyway.
layout(constant_id = 34) const bool LATE_SCALE = false;

float scoreUnit() { return LATE_SCALE ? tile.scale : 1; }

// Turns a product of scaled q and k into a score, in that unit.
float scoreScale(uint qExponent) {
    if (LATE_SCALE) return 1;
    return Q_TYPE == F16 && !K_SCALED ? tile.scale : unscale(tile.scale, shiftOf(qExponent) + shiftOf(kExponent));
}

// Of a whole row of q, by one invocation.
uint peakExponentOfQuery(uint row) {
    float peak = 0;
    for (uint piece = 0; piece < D / 8; piece++) peak = max(peak, peakOf(loadEight(queryAddress(row), piece, Q_TYPE)));
    return exponentOf(peak);
}

uint queryExponent(uint row) { return Q_TYPE == F16 ? UNSCALED : peakExponentOfQuery(row); }
