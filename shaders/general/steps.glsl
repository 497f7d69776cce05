// One step of a chain: any elementwise operation, with NumPy's results.
// A SIMPLE module lacks the long ones, since a compiler spends its time on code that it then drops.
// With GATES it has the three that gates and losses need.
#include "general/combine.glsl"
#include "general/functions.glsl"

float onReals(uint operation, float a, float b) {
#ifndef SIMPLE
    if (operation == POW) return power(a, b);
#endif
    if (isNaN(a)) return a;
    precise float difference = a - b, square = a * a;
    float size = abs(a);
    if (operation == SUBTRACT) return difference;
    if (operation == SQUARE) return square;
    if (operation == DIVIDE) return quotient(a, b);
    if (operation == NEGATIVE) return withSign(a, !hasSign(a));
    if (operation == ABS) return withSign(a, false);
    if (operation == SIGN) return isZero(a) ? 0 : withSign(1, hasSign(a));
    if (operation == RELU) return hasSign(a) ? 0 : a;
    if (operation == FLOOR) return floor(a);
    if (operation == CEIL) return ceil(a);
    if (operation == ROUND) return roundEven(a);
    if (operation == TRUNC) return trunc(a);
    if (operation == SQRT) return squareRoot(a);
    if (operation == RSQRT || operation == RECIPROCAL) return quotient(1, operation == RSQRT ? squareRoot(a) : a);
#ifdef GATES
    return operation == EXP ? exponential(a) : timesSigmoid(operation == SIGMOID ? 1 : a, a);
#elif defined(SIMPLE)
    return a;
#else
    if (operation == FLOOR_DIVIDE || operation == REMAINDER)
        return isNaN(b) ? b : floorDivision(a, b)[int(operation == REMAINDER)];
    if (operation == EXP) return exponential(a);
    if (operation == EXPM1) return exponentialLessOne(a);
    if (operation == LOG1P) return logarithmOfOnePlus(a);
    if (operation == LOG) return logarithm(a, LN_2, 1);
    if (operation == LOG2) return logarithm(a, 1, LOG2_E);
    if (operation == LOG10) return logarithm(a, 0.30102999566, 0.43429448190);
    if (operation == SIN || operation == COS || operation == TAN) {
        vec2 both = sineAndCosine(a);
        return operation == TAN ? both.x / both.y : both[int(operation == COS)];
    }
    if (operation == ATAN2 || operation == ATAN || operation == ASIN || operation == ACOS) {
        float side = operation == ATAN2 ? b : operation == ATAN ? 1 : squareRoot((1 - a) * (1 + a));
        return isNaN(side) ? side : angleOf(operation == ACOS ? side : a, operation == ACOS ? a : side);
    }
    if (operation == SINH || operation == COSH)
        return withSign(hyperbolic(size)[int(operation == COSH)], operation == SINH && hasSign(a));
    if (operation == TANH) {
        float grown = exponentialLessOne(2 * min(size, 10));
        return withSign(size > 10 ? 1 : grown / (grown + 2), hasSign(a));
    }
    if (operation == ASINH) return withSign(inverseHyperbolic(size, square / (1 + sqrt(1 + square))), hasSign(a));
    if (operation == ACOSH) return a < 1 ? NOT_A_NUMBER : inverseHyperbolic(a - 1, sqrt((a - 1) * (a + 1)));
    if (operation == ATANH)
        return size > 1 ? NOT_A_NUMBER : withSign(logarithmOfOnePlus(quotient(2 * size, 1 - size)) / 2, hasSign(a));
    if (operation == ERF) return errorFunction(a);
    if (operation == GELU) return gelu(a);
    float slope = operation == GELU_TANH ? 1.59576912161 * (1 + 0.044715 * square) : 1;
    return timesSigmoid(operation == SIGMOID ? 1 : a, slope * a);
#endif
}

int64_t wholePower(int64_t base, int64_t exponent) {
    if (exponent < 0) return abs(base) != 1 ? 0l : (exponent & 1) != 0 ? base : 1l;
    int64_t result = 1;
    for (; exponent != 0; exponent >>= 1, base *= base) result *= (exponent & 1) != 0 ? base : 1l;
    return result;
}

// As `floorDivision`. Both are 0 if b is. Sizes are divided, since signed division can trap.
i64vec2 wholeDivision(int64_t a, int64_t b) {
    if (b == 0) return i64vec2(0);
    uint64_t size = uint64_t(abs(a)) / max(uint64_t(abs(b)), 1ul);
    int64_t count = int64_t(a < 0 != b < 0 ? 0 - size : size), rest = a - count * b;
    return rest != 0 && a < 0 != b < 0 ? i64vec2(count - 1, rest + b) : i64vec2(count, rest);
}

// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
uint64_t scrambled(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ul;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBul;
    return bits ^ bits >> 31;
}

int64_t onWholes(uint operation, int64_t a, int64_t b) {
    if (operation == SUBTRACT) return a - b;
    if (operation == SQUARE) return a * a;
#ifndef SIMPLE
    if (operation == FLOOR_DIVIDE || operation == REMAINDER) return wholeDivision(a, b)[int(operation == REMAINDER)];
    if (operation == POW) return wholePower(a, b);
#endif
    if (operation == NEGATIVE) return -a;
    if (operation == ABS) return abs(a);
    if (operation == SIGN) return int64_t(a > 0) - int64_t(a < 0);
    if (operation == RELU) return max(a, 0l);
    if (operation == BITWISE_AND) return a & b;
    if (operation == BITWISE_OR) return a | b;
    if (operation == BITWISE_XOR) return a ^ b;
    if (operation == BITWISE_INVERT) return ~a;
    if (operation == BITWISE_LEFT_SHIFT) return uint64_t(b) < 64 ? a << uint(b) : 0l;
    if (operation == BITWISE_RIGHT_SHIFT) return a >> uint(min(uint64_t(b), 63ul));
    if (operation == SCRAMBLE) return int64_t(scrambled(uint64_t(a)));
    return a;  // which is rounded already
}

bool holds(uint operation, bool onFloats, Value a, Value b) {
    bool hasNaN = onFloats && (isNaN(a.real) || isNaN(b.real));
    bool isLess = onFloats ? rankOf(a.real) < rankOf(b.real) : a.whole < b.whole;
    bool isEqual = onFloats ? rankOf(a.real) == rankOf(b.real) : a.whole == b.whole;
    if (operation == LOGICAL_XOR) return (a.whole != 0) != (b.whole != 0);
    if (operation == LOGICAL_NOT) return a.whole == 0;
    if (operation == ISNAN) return hasNaN;
    if (operation == ISINF) return !isFinite(a.real) && !hasNaN;
    if (operation == ISFINITE) return isFinite(a.real);
    if (operation == NOT_EQUAL) return hasNaN || !isEqual;
    if (hasNaN) return false;
    if (operation == EQUAL) return isEqual;
    if (operation == LESS || operation == GREATER_EQUAL) return isLess == (operation == LESS);
    return (isLess || isEqual) == (operation == LESS_EQUAL);
}

// Towards zero, and to the type's nearer end past it. NaN gives 0.
Value truncated(float real, uint type) {
    if (type == I32) return ofInt(int(narrow(real, I32)));
    if (isNaN(real)) return ofInt(0);
    if (type != I64) return ofInt(int(type == U8 ? clamp(real, 0, 255) : clamp(real, -128, 127)));
    return ofWhole(real >= twoTo(63) ? int64_t(~0ul >> 1) : int64_t(max(real, -twoTo(63))));
}

// The result is not yet rounded to `type`. An operation of fewer operands gets its first again.
Value takeStep(uint operation, bool onFloats, uint type, Value a, Value b, Value c) {
    isCoarse = type == F16;
    if (operation == CAST) return onFloats && !isFloat(type) && type != BOOL ? truncated(a.real, type) : a;
    if (operation == WHERE) return Value(a.whole != 0 ? b.real : c.real, a.whole != 0 ? b.whole : c.whole);
    if (operation != SUBTRACT && operation <= LOGICAL_OR) return combine(operation, onFloats, a, b);
    if (operation != SUBTRACT && operation <= ISFINITE) return ofTruth(holds(operation, onFloats, a, b));
    return onFloats ? ofReal(onReals(operation, a.real, b.real)) : ofWhole(onWholes(operation, a.whole, b.whole));
}
