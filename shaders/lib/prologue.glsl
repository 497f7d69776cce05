// What comes before a product: RMS norm and SwiGLU. They have kernels of their own, and matmul_direct.comp fuses them.

float squares(Eight values) { return addProducts(values[0], values[0], dot(values[1], values[1])); }

const float GROW = 18446744073709551616.0 * 65536, SHRINK = 1 / GROW;  // 2^80

// The sum of squares, and those of smaller and of larger values, which take over where it leaves float32's range.
vec3 squareSums(Eight values) {
    precise Eight shrunk = values * SHRINK, grown = values * GROW;
    return vec3(squares(values), squares(shrunk), squares(grown));
}

// Their product is one over the root mean square.
vec2 normFactors(vec3 means, float eps) {
    precise float grownEps = eps * GROW * GROW;
    if (eps < 1e-30 && means.x < 1e-30) return vec2(GROW, inversesqrt(means.z + grownEps));
    return means.x > 1e30 ? vec2(SHRINK, inversesqrt(means.y)) : vec2(1, inversesqrt(means.x + eps));
}

Eight normalized(Eight values, Eight weights, vec2 factors) {
    precise Eight inRange = values * factors.x;
    return matrixCompMult(inRange * factors.y, weights);
}

Eight gated(Eight gate, Eight up) {
    return matrixCompMult(Eight(gate[0] / (1 + exp(-gate[0])), gate[1] / (1 + exp(-gate[1]))), up);
}
