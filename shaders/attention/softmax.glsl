// The running softmax of one row: its top score so far, and the sum of its weights relative to that.

struct Softmax { float top, sum; };

const float LOWEST = -3.4028234e38;  // finite, so that a row with every key masked never computes inf - inf
const float LOG2_E = 1.44269504;
const Softmax NO_KEYS = Softmax(LOWEST, 0);

#ifdef HALF_MATH
const float TOP_POWER = 14;  // the top weight is 2^14, which keeps small ones out of float16's subnormals
#else
const float TOP_POWER = 0;
#endif

// By its bits, because a compiler may assume finite numbers.
bool isMinusInfinity(float score) { return floatBitsToUint(score) == 0xFF800000u; }

// Not fused with the product that made the score, whose rounding could leave a huge score far from its own top.
float gapOf(float score, float top) {
    precise float gap = score - top;
    return gap;
}

// Scores and tops are counted in `unit`, which is positive.
float weightOf(float score, float top, float unit) { return exp2(fma(gapOf(score, top), unit * LOG2_E, TOP_POWER)); }
float weightOf(float score, float top) { return weightOf(score, top, 1); }

// Moves the top up to `top`, and returns the factor by which earlier sums shrink.
float raiseTop(inout Softmax softmax, float top, float unit) {
    top = max(top, softmax.top);
    float shrink = exp((softmax.top - top) * unit);
    softmax = Softmax(top, softmax.sum * shrink);
    return shrink;
}

// The built-in tanh may be good to three digits only, and the cap multiplies its error.
float capped(float score, float cap) {
    float x = score / cap;
    return cap * (abs(x) < 0.06 ? x * (1 - x * x * (1.0 / 3 - x * x * (2.0 / 15))) : 1 - 2 / (exp(min(2 * x, 80)) + 1));
}

Softmax withSink(Softmax softmax, float sink) {
    raiseTop(softmax, sink, 1);
    return Softmax(softmax.top, softmax.sum + weightOf(sink, softmax.top));
}

// What a unit of weight, taken relative to `top`, is of the whole. Nothing, for a row with no keys.
float shareOf(float top, Softmax whole) { return whole.sum == 0 ? 0 : exp(top - whole.top) / whole.sum; }

float logSumOf(Softmax softmax) {
    return softmax.sum == 0 ? MINUS_INFINITY : softmax.top + log(softmax.sum * exp2(-TOP_POWER));
}
