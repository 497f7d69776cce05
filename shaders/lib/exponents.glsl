// Matrix units take float16, whose range is narrow. So each row of either operand is scaled by a power of two
// that brings its peak to just under 2^(PEAK_POWER + 1), and the sums are scaled back in float32.
// A row's "exponent" is one byte: the biased float32 exponent of its largest value.

#ifdef HALF_SUMS
const int PEAK_POWER = -1;  // products stay under 1, so that float16 sums do not overflow
#else
const int PEAK_POWER = 14;
#endif
const uint UNSCALED = uint(127 + PEAK_POWER);  // the exponent whose gain is 1

float powerOfTwo(int power) { return uintBitsToFloat(uint(clamp(power, -126, 127) + 127) << 23); }

int shiftOf(uint exponent) { return clamp(int(exponent) - int(UNSCALED), -126, 126); }

float gainOf(uint exponent) { return powerOfTwo(-shiftOf(exponent)); }

// In two steps, since 2^shift may be outside float32 while the result is inside it.
float unscale(float sum, int shift) { return sum * powerOfTwo(shift >> 1) * powerOfTwo(shift - (shift >> 1)); }

// A NaN or an infinity may spoil a row's exponent, but it spoils all of that row's sums anyway.
uint exponentOf(float peak) { return bitsOf(floatBitsToUint(peak), 23, 8); }

float peakOf(Eight values) {
    vec4 four = max(abs(values[0]), abs(values[1]));
    return max(max(four.x, four.y), max(four.z, four.w));
}
