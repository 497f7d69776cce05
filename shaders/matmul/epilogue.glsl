// The end of every product: y = activation(sums + bias) + residual, in y's type.
// The including kernel's push constants `p` give y, bias, residual, their row strides, and n.

const uint NO_ACTIVATION = 0, RELU = 1, GELU = 2, SILU = 3;  // as ACTIVATIONS in vkgemm/_plan/matmul/problem.py

layout(constant_id = 20) const uint Y_TYPE = F32;
layout(constant_id = 21) const uint BIAS_TYPE = ABSENT;
layout(constant_id = 22) const uint RESIDUAL_TYPE = ABSENT;
layout(constant_id = 23) const uint ACTIVATION = NO_ACTIVATION;
layout(constant_id = 24) const bool Y_ALIGNED = false;  // y, bias and residual all allow vector accesses

#include "lib/normal_tail.glsl"

#ifndef BIASES
#define BIASES p.bias
#define TAKES_BIAS true
#endif

float activate(float x) {
    if (ACTIVATION == RELU) return int(floatBitsToUint(x)) < 0 && !isNaN(x) ? 0.0 : x;  // max() would drop a NaN
    if (ACTIVATION == GELU) return x * (x < 0 ? normalTail(-x) : 1.0 - normalTail(x));
    if (ACTIVATION == SILU) return x / (1.0 + exp(-x));
    return x;
}

// `residual` may be `y` itself: each element is read by the invocation that then writes it.
void finishOne(uint row, uint column, float sum) {
    if (BIAS_TYPE != ABSENT && TAKES_BIAS) sum += loadOne(BIASES, column, BIAS_TYPE);
    sum = activate(sum);
    if (RESIDUAL_TYPE != ABSENT)
        sum += loadOne(rowAddress(p.residual, row, p.residualStride, RESIDUAL_TYPE), column, RESIDUAL_TYPE);
    storeOne(rowAddress(p.y, row, p.yStride, Y_TYPE), column, Y_TYPE, sum);
}

// Four columns from a multiple of four; those past n are dropped.
void finishFour(uint row, uint column, vec4 sums) {
    if (!Y_ALIGNED) {
        [[dont_unroll]] for (uint i = 0; i < 4 && column + i < p.n; i++) finishOne(row, column + i, sums[i]);
    } else if (column < p.n) {
        if (BIAS_TYPE != ABSENT && TAKES_BIAS) sums += loadFour(BIASES, column / 4, BIAS_TYPE);
        sums = vec4(activate(sums.x), activate(sums.y), activate(sums.z), activate(sums.w));
        if (RESIDUAL_TYPE != ABSENT)
            sums += loadFour(rowAddress(p.residual, row, p.residualStride, RESIDUAL_TYPE), column / 4, RESIDUAL_TYPE);
        storeFour(rowAddress(p.y, row, p.yStride, Y_TYPE), column / 4, Y_TYPE, sums);
    }
}
