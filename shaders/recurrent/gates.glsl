// The small functions of recurrent layers.

const float NORM_EPS = 1e-6;  // under the root, when a query or a key is normalized

float sumOf(vec4 four) { return (four.x + four.y) + (four.z + four.w); }

float sigmoid(float x) { return 1 / (1 + exp(-x)); }

float silu(float x) { return x / (1 + exp(-x)); }

// A slow decay is applied many times over, and so would be a bias in the driver's `exp`.
float decayOf(float g) { return abs(g) < 1.0 / 16 ? 1 + g * (1 + g * (0.5 + g * (1.0 / 6 + g * (1.0 / 24)))) : exp(g); }

// Near 1 the driver's `log` has few digits, so log(1 + t) is the series of 2 * atanh(t / (2 + t)).
float softplus(float x) {
    float t = exp(-abs(x)), s = t / (2 + t), sum = 0;
    UNROLL for (int power = 13; power > 0; power -= 2) sum = fma(sum, s * s, 2.0 / power);
    return max(x, 0) + s * sum;
}
