// The operations' numbers, and those that reductions share with chains.

// As OPERATIONS in vkgemm/_plan/general/operations.py.
const uint CAST = 0, WHERE = 1, ADD = 2, SUBTRACT = 3, MULTIPLY = 4, MAXIMUM = 5, MINIMUM = 6, LOGICAL_AND = 7,
    LOGICAL_OR = 8, LOGICAL_XOR = 9, LOGICAL_NOT = 10, EQUAL = 11, NOT_EQUAL = 12, LESS = 13, LESS_EQUAL = 14,
    GREATER = 15, GREATER_EQUAL = 16, ISNAN = 17, ISINF = 18, ISFINITE = 19, BITWISE_AND = 20, BITWISE_OR = 21,
    BITWISE_XOR = 22, BITWISE_INVERT = 23, BITWISE_LEFT_SHIFT = 24, BITWISE_RIGHT_SHIFT = 25, SCRAMBLE = 26,
    FLOOR_DIVIDE = 27, REMAINDER = 28, POW = 29, NEGATIVE = 30, ABS = 31, SIGN = 32, SQUARE = 33, RELU = 34,
    FLOOR = 35, CEIL = 36, ROUND = 37, TRUNC = 38, DIVIDE = 39, ATAN2 = 40, SQRT = 41, RSQRT = 42, RECIPROCAL = 43,
    EXP = 44, EXPM1 = 45, LOG = 46, LOG1P = 47, LOG2 = 48, LOG10 = 49, SIN = 50, COS = 51, TAN = 52, ASIN = 53,
    ACOS = 54, ATAN = 55, SINH = 56, COSH = 57, TANH = 58, ASINH = 59, ACOSH = 60, ATANH = 61, ERF = 62, SIGMOID = 63,
    SILU = 64, GELU = 65, GELU_TANH = 66;

Value combine(uint operation, bool onFloats, Value a, Value b) {
    if (operation == LOGICAL_AND) return ofTruth(a.whole != 0 && b.whole != 0);
    if (operation == LOGICAL_OR) return ofTruth(a.whole != 0 || b.whole != 0);
    if (!onFloats) {
        if (operation == ADD) return ofWhole(a.whole + b.whole);
        if (operation == MULTIPLY) return ofWhole(a.whole * b.whole);
        return ofWhole(operation == MAXIMUM ? max(a.whole, b.whole) : min(a.whole, b.whole));
    }
    precise float sum = a.real + b.real, product = a.real * b.real;
    if (operation == ADD) return ofReal(sum);
    if (operation == MULTIPLY) return ofReal(product);
    bool takesB = operation == MAXIMUM ? rankOf(b.real) > rankOf(a.real) : rankOf(b.real) < rankOf(a.real);
    return ofReal(!isNaN(a.real) && (takesB || isNaN(b.real)) ? b.real : a.real);
}

// What leaves the other operand as it is.
Value neutral(uint operation, bool onFloats) {
    if (operation == MAXIMUM) return onFloats ? ofReal(MINUS_INFINITY) : ofWhole(int64_t(1ul << 63));
    if (operation == MINIMUM) return onFloats ? ofReal(INFINITY) : ofWhole(int64_t(~0ul >> 1));
    return ofTruth(operation == MULTIPLY || operation == LOGICAL_AND);
}
