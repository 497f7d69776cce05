// Functions of a float32, good to a few last places over its whole range. Vulkan promises far less of its own: its
// sine has 11 bits, and only within one turn. The caller passes NaN on by itself.
#include "lib/normal_tail.glsl"

const float PI = 3.14159265359, LN_2 = 0.69314718056, LOG2_E = 1.44269504089;

float twoTo(int power) { return uintBitsToFloat(uint(clamp(power, -126, 127) + 127) << 23); }

// In two steps, since the power may be outside float32 while the result is inside it.
float timesTwoTo(float value, int power) {
    precise float result = value * twoTo(power >> 1) * twoTo(power - (power >> 1));
    return result;
}

// A float is significand * 2^lastPlace.
uint significandOf(float value) { return sizeBits(value) & 0x7FFFFFu | uint(sizeBits(value) >= 0x800000u) << 23; }
int lastPlaceOf(float value) { return max(int(sizeBits(value) >> 23), 1) - 150; }

float upperHalf(float value) { return uintBitsToFloat(floatBitsToUint(value) & 0xFFFFF000u); }

// target - a * b. Halves multiply exactly, so this needs no fused multiply-add, which drivers do not promise.
float shortfall(float target, float a, float b) {
    precise float aHigh = upperHalf(a), aLow = a - aHigh, bHigh = upperHalf(b), bLow = b - bHigh;
    precise float rest = target - aHigh * bHigh - aHigh * bLow - aLow * bHigh - aLow * bLow;
    return rest;
}

const float LEAST_REFINED = 1e-28;  // below it, the shortfall would be subnormal

// A GPU multiplies by a rough reciprocal. One more step makes 6 / 3 exactly 2.
float quotient(float a, float b) {
    if (isZero(b)) return isZero(a) ? NOT_A_NUMBER : withSign(INFINITY, hasSign(a) != hasSign(b));
    float gain = twoTo(abs(b) > 1e30 ? -32 : abs(b) < LEAST_REFINED ? 32 : 0);  // or a part of b would be subnormal
    precise float top = a * gain, bottom = b * gain, rough = top / bottom;
    precise float refined = rough + shortfall(top, rough, bottom) / bottom;
    return abs(top) > LEAST_REFINED && abs(rough) > LEAST_REFINED && isFinite(refined) ? refined : rough;
}

float squareRoot(float x) {
    if (rankOf(x) < 0) return NOT_A_NUMBER;
    if (isZero(x) || !isFinite(x)) return x;
    precise float rough = sqrt(x), refined = rough + shortfall(x, rough, rough) / (2 * rough);
    return x > LEAST_REFINED && isFinite(refined) ? refined : rough;
}

// What is left of |a| after the most whole |b|, exactly.
float leftOver(float a, float b) {
    if (sizeBits(a) < sizeBits(b)) return abs(a);
    uint divisor = max(significandOf(b), 1), rest = significandOf(a) % divisor;
    for (int places = lastPlaceOf(a) - lastPlaceOf(b); places > 0; places -= 8) rest = (rest << min(places, 8)) % divisor;
    return timesTwoTo(float(rest), lastPlaceOf(b));
}

// The quotient rounded down, and the remainder, which has b's sign.
vec2 floorDivision(float a, float b) {
    if (isZero(b)) return vec2(quotient(a, b), NOT_A_NUMBER);
    if (!isFinite(a)) return vec2(NOT_A_NUMBER);
    precise float rest = withSign(leftOver(a, b), hasSign(a)), count = roundEven(quotient(a - rest, b));
    bool signsDiffer = hasSign(a) != hasSign(b);
    if (signsDiffer && !isZero(rest)) return vec2(count - 1, rest + b);
    return vec2(withSign(count, signsDiffer), withSign(rest, hasSign(b)));
}

// Set where a result is rounded to float16, which the driver's own exponential is good enough for.
bool isCoarse = false;

float exponential(float x) {
    if (x > 89) return INFINITY;
    if (isCoarse) return exp(max(x, -104));
    if (x < -104) return 0;
    // ln 2 in two parts, of which the first has few enough bits to multiply exactly.
    precise float twos = roundEven(x * LOG2_E), rest = x - twos * 0.693359375 + twos * 2.12194440e-4;
    return timesTwoTo(exp(rest), int(twos));
}

float exponentialLessOne(float x) {
    if (abs(x) > (isCoarse ? 0.03 : 0.5)) return exponential(x) - 1;
    float series = 1;
    UNROLL for (int n = 8; n > 1; n--) if (n <= 3 || !isCoarse) series = 1 + series * x * (1.0 / n);
    return x * series;
}

// x + x^3 / 3 + x^5 / 5 and so on: atanh(x) if `square` is x^2, and atan(x) if it is -x^2.
float oddSeries(float x, float square, int terms) {
    float series = 0;
    UNROLL for (int n = terms - 1; n >= 0; n--) series = series * square + 1.0 / (2 * n + 1);
    return x * series;
}

// Of a positive, finite x: the nearest power of two, and the natural logarithm of what it leaves.
vec2 logarithmParts(float x) {
    uint bits = floatBitsToUint(float(significandOf(x)));
    int twos = int(bits - 0x3F3504F3u) >> 23;  // those of the root of a half
    float near = uintBitsToFloat(bits - (uint(twos) << 23)), ratio = (near - 1) / (near + 1);
    return vec2(twos + lastPlaceOf(x), 2 * oddSeries(ratio, ratio * ratio, 5));
}

// The units are the logarithms of 2 and of e, in the base that is wanted.
float logarithm(float x, float ofTwo, float ofE) {
    if (isZero(x)) return MINUS_INFINITY;
    if (hasSign(x)) return NOT_A_NUMBER;
    vec2 parts = logarithmParts(x);
    return isFinite(x) ? parts.x * ofTwo + parts.y * ofE : x;
}

float logarithmOfOnePlus(float x) {
    precise float sum = 1 + x, lost = x - (sum - 1);
    if (sum == 1) return x;
    return logarithm(sum, LN_2, 1) + (sum > 0 && sum < 1e9 ? lost / sum : 0);
}

float power(float a, float b) {
    if (isZero(b) || floatBitsToUint(a) == 0x3F800000u) return 1;
    if (isNaN(a) || isNaN(b)) return NOT_A_NUMBER;
    bool isWhole = trunc(b) == b, isNegative = hasSign(a) && isWhole && abs(b) < twoTo(24) && (int(b) & 1) != 0;
    float size = abs(a), result = 1;
    if (rankOf(a) < 0 && isFinite(a) && !isWhole) return NOT_A_NUMBER;
    if (isWhole && abs(b) < 32) {  // so that 3^2 is exactly 9
        UNROLL for (int bit = 0; bit < 5; bit++, size *= size) result *= (int(abs(b)) >> bit & 1) != 0 ? size : 1;
        return withSign(b < 0 ? quotient(1, result) : result, isNegative);
    }
    if (size == 1) return withSign(1, isNegative);
    vec2 parts = logarithmParts(size);
    // The large part of the exponent is kept exact, since its error would be the result's.
    precise float large = upperHalf(b) * parts.x, small = (b - upperHalf(b)) * parts.x + b * (parts.y * LOG2_E);
    precise float twos = roundEven(large + small), rest = large - twos + small;
    bool isPastRange = isZero(a) || !isFinite(a) || !isFinite(twos) || abs(twos) > 200;
    if (isPastRange) return withSign(size > 1 == b > 0 ? INFINITY : 0, isNegative);
    return withSign(timesTwoTo(exp2(rest), int(twos)), isNegative);
}

// |x| in quarter turns, less whole turns, with 62 bits after the point. Only 96 bits of 2 / pi can reach those.
uint64_t quarterTurns(float x) {
    const uint TWO_OVER_PI[8] = {0, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u,
                                 0xFE5163ABu};
    uint first = uint(clamp(lastPlaceOf(x) + 30, 0, 134));
    u64vec3 products;
    UNROLL for (uint i = 0; i < 3; i++) {
        uint64_t words = packUint2x32(uvec2(TWO_OVER_PI[first / 32 + i + 1], TWO_OVER_PI[first / 32 + i]));
        products[i] = (words << first % 32 >> 32) * significandOf(x);
    }
    return (products.x << 32) + products.y + (products.z >> 32);
}

vec2 sineAndCosine(float x) {
    if (!isFinite(x)) return vec2(NOT_A_NUMBER);
    uint64_t turns = quarterTurns(x);
    bool isSmall = abs(x) < PI / 4;
    uint quarter = isSmall ? 0 : uint(turns + (1ul << 61) >> 62);
    float angle = isSmall ? abs(x) : float(int64_t(turns << 2)) * (PI / 2 * twoTo(-64));
    vec2 both = vec2(1);
    UNROLL for (int n = 10; n > 0; n -= 2) both = 1 - both * angle * angle * vec2(1.0 / (n * n + n), 1.0 / (n * n - n));
    both.x *= angle;
    if (quarter % 2 == 1) both = vec2(both.y, -both.x);
    if (quarter >= 2) both = -both;
    return vec2(hasSign(x) ? -both.x : both.x, both.y);
}

float angleOf(float y, float x) {
    if (isNaN(x)) return x;
    bool isSteep = sizeBits(y) > sizeBits(x);
    float slope = sizeBits(y) == sizeBits(x) ? float(!isZero(x)) : abs(isSteep ? quotient(x, y) : quotient(y, x));
    bool isTurned = slope > 0.4142;  // by an eighth, which keeps the series short
    if (isTurned) slope = (slope - 1) / (slope + 1);
    float angle = oddSeries(slope, -slope * slope, 9) + (isTurned ? PI / 4 : 0);
    if (isSteep) angle = PI / 2 - angle;
    return withSign(hasSign(x) ? PI - angle : angle, hasSign(y));
}

// sinh and cosh of a size. e^size itself would overflow before they do.
vec2 hyperbolic(float size) {
    float grown = exponentialLessOne(min(size, 20)), root = exponential(size / 2);
    precise float large = 0.5 * root * root;
    return size > 20 ? vec2(large) : 0.5 * (grown + vec2(grown, grown + 2) / (grown + 1));
}

// asinh if `other` is the root of size^2 + 1, less 1, and acosh of size + 1 if it is that of (size + 1)^2 - 1.
float inverseHyperbolic(float size, float other) {
    return size > 1e9 ? logarithm(size, LN_2, 1) + LN_2 : logarithmOfOnePlus(size + other);
}

float errorFunction(float x) {
    if (abs(x) > 0.5) return withSign(1 - 2 * normalTail(abs(x) * 1.41421356237), hasSign(x));
    float series = 0;
    UNROLL for (int n = 6; n >= 0; n--) series = 1.0 / (2 * n + 1) - series * x * x * (1.0 / (n + 1));
    return 1.12837916710 * x * series;
}

// Far below zero the sigmoid is too small for float32, so the factor meets its two roots in turn.
float timesSigmoid(float factor, float x) {
    precise float root = exponential(-abs(x) / 2), top = x < 0 ? factor * root * root : factor;
    return top / (1 + root * root);
}

// Likewise the normal distribution's tail, so there it takes that tail's asymptotic series.
float gelu(float x) {
    float tail = normalTail(abs(x)), inverse = 1 / (x * x);
    if (isCoarse || x > -12 || !isFinite(x)) return x * (x < 0 ? tail : 1 - tail);
    return -0.39894228040 * exponential(-0.5 * x * x) * (1 - inverse * (1 - 3 * inverse * (1 - 5 * inverse)));
}
