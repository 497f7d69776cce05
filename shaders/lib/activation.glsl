// The activation that a kernel applies to its results.
#include "lib/normal_tail.glsl"

const uint NO_ACTIVATION = 0, RELU = 1, GELU = 2, SILU = 3;  // as ACTIVATIONS in vkgemm/_plan/matmul/problem.py
layout(constant_id = 23) const uint ACTIVATION = NO_ACTIVATION;

float activate(float x) {
    if (ACTIVATION == RELU) return int(floatBitsToUint(x)) < 0 && !isNaN(x) ? 0.0 : x;  // max() would drop a NaN
    if (ACTIVATION == GELU) return x * (x < 0 ? normalTail(-x) : 1.0 - normalTail(x));
    if (ACTIVATION == SILU) return x / (1.0 + exp(-x));
    return x;
}
