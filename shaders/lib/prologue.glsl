// What comes before a product: RMS norm, or a gate. They have kernels of their own, and some products fuse them.

float squares(Eight values) { return addProducts(values[0], values[0], dot(values[1], values[1])); }

const float GROW = 1.2676506e30, SHRINK = 8.2718061e-25;  // 2^100 and 2^-80

// The sum of squares, and those of smaller and of larger values, which take over where it leaves float32's range.
vec3 squareSums(Eight values) {
    precise Eight shrunk = values * SHRINK;
    vec3 sums = vec3(squares(values), squares(shrunk), 0);
    [[dont_flatten]] if (sums.x < 1e-20) sums.z = squares(amplified(values, GROW));
    return sums;
}

// One over the root mean square is gain * root * after. The first and last are powers of two.
struct Norm { float gain, root, after; };

Norm normOf(vec3 means, float eps) {
    if (means.x > 1e30) return Norm(SHRINK, inversesqrt(means.y), 1);
    if (!(means.x < 1e-30)) return Norm(1, inversesqrt(means.x + eps), 1);
    if (eps >= 1e-30) return Norm(GROW, inversesqrt(means.x + eps), 1 / GROW);
    precise float grownEps = amplified(eps, GROW) * GROW;
    return Norm(GROW, inversesqrt(means.z + grownEps), 1);
}

Eight normalized(Eight values, Eight weights, Norm norm) {
    precise Eight inRange = amplified(values, norm.gain), unit = inRange * norm.root * norm.after;
    return matrixCompMult(unit, weights);
}

const uint SILU_GATE = 0, GELU_TANH_GATE = 1, SIGMOID_GATE = 2;  // as GATES in vkgemm/_plan/rowwise/elementwise.py
layout(constant_id = 95) const uint GATE_ACTIVATION = SILU_GATE;

// Each activation has a sigmoid. Far below zero that is too small for float32, so each factor takes the root of it.
vec4 gated(vec4 gate, vec4 up) {
    vec4 slope = GATE_ACTIVATION == GELU_TANH_GATE ? gate * (1.59576912 + 0.0713548163 * gate * gate) : gate;
    vec4 root = exp(-0.5 * abs(slope)), side = mix(vec4(1), root, lessThan(gate, vec4(0)));
    precise vec4 left = GATE_ACTIVATION == SIGMOID_GATE ? side : gate * side, right = up * side;
    precise vec4 result = left / (1 + root * root) * right;
    return result;
}

Eight gated(Eight gate, Eight up) { return Eight(gated(gate[0], up[0]), gated(gate[1], up[1])); }
