// Matrix units take float16, whose range is narrow. So each row of either operand is scaled by a power of two
// that brings its peak to just under 2^(PEAK_POWER + 1), and the sums are scaled back in float32.
// A row's "exponent" is one byte: the biased float32 exponent of its largest value.
// Drivers may treat float32's subnormals as zeros, so where they could matter they are read and made as integers.

#ifdef HALF_SUMS
const int PEAK_POWER = -1;  // products stay under 1, so that float16 sums do not overflow
#elif defined(SHORT_SUMS)
const int PEAK_POWER = 5;  // for matmul_packed.comp, whose short sums are float16
#else
const int PEAK_POWER = 14;
#endif
const uint UNSCALED = uint(127 + PEAK_POWER);  // the exponent whose gain is 1
const uint SIGN_BIT = 0x80000000u;
const float SUBNORMALS_MATTER = 1.2379400e27;  // 2^90: a row with a greater gain is near the end of the range

float powerOfTwo(int power) { return uintBitsToFloat(uint(clamp(power, -126, 127) + 127) << 23); }

int shiftOf(uint exponent) { return clamp(int(exponent) - int(UNSCALED), -126, 126); }

float gainOf(uint exponent) { return powerOfTwo(-shiftOf(exponent)); }

// A NaN or an infinity may spoil a row's exponent, but it spoils all of that row's sums anyway.
uint exponentOf(float peak) { return bitsOf(floatBitsToUint(peak), 23, 8); }

// The same, but 0 only for zero.
uint exponentUnlessZero(float value) { return max(exponentOf(value), min(floatBitsToUint(value) << 1, 1)); }

float amplified(float value, float gain) {
    uint bits = floatBitsToUint(value);
    float lastPlace = uintBitsToFloat((floatBitsToUint(gain) - (149u << 23)) | (bits & SIGN_BIT));
    precise float product = value * gain;
    return gain > SUBNORMALS_MATTER && exponentOf(value) == 0 ? float(bitsOf(bits, 0, 23)) * lastPlace : product;
}

Eight amplified(Eight values, float gain) {
    [[dont_flatten]] if (gain > SUBNORMALS_MATTER) {
        UNROLL for (uint i = 0; i < 8; i++) values[i / 4][i % 4] = amplified(values[i / 4][i % 4], gain);
        return values;
    }
    return values * gain;
}

// In two steps, since 2^shift may be outside float32 while the result is inside it.
float unscale(float sum, int shift) {
    precise float result = sum * powerOfTwo(shift >> 1) * powerOfTwo(shift - (shift >> 1));
    return result;
}

// The same for a result, which may be subnormal.
float unscaleResult(float sum, int shift) {
    float result = unscale(sum, shift);
    [[dont_flatten]] if (shift < -90 && exponentOf(result) == 0)
        return uintBitsToFloat((floatBitsToUint(sum) & SIGN_BIT) | uint(unscale(abs(sum), shift + 149) + 0.5));
    return result;
}

// Moves a number's power of two to `shift`, and returns what is left: from 1 to 2, unless it is zero or not finite.
float takePower(float value, inout int shift) {
    if (exponentOf(value) == 0) {
        value = amplified(value, powerOfTwo(100));
        shift -= 100;
    }
    if (exponentOf(value) % 255 == 0) return value;
    shift += int(exponentOf(value)) - 127;
    return uintBitsToFloat((floatBitsToUint(value) & 0x807FFFFFu) | 0x3F800000u);
}

float peakOf(Eight values) {
    vec4 four = max(abs(values[0]), abs(values[1]));
    return max(max(four.x, four.y), max(four.z, four.w));
}
