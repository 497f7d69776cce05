// The end of every product: y = activation(sums + bias) + residual, in y's type.
// The including kernel's push constants `p` give y, bias, residual, their row strides, and n.

layout(constant_id = 20) const uint Y_TYPE = F32;
layout(constant_id = 21) const uint BIAS_TYPE = ABSENT;
layout(constant_id = 22) const uint RESIDUAL_TYPE = ABSENT;
layout(constant_id = 24) const bool Y_ALIGNED = false;  // y, bias and residual all allow vector accesses

#include "lib/activation.glsl"

#ifndef BIASES
#define BIASES p.bias
#define TAKES_BIAS true
#endif

#ifdef PATCHES
// y is images with their channels first, [rows / yStride, n, yStride]. It takes only a bias, which is in whole vectors.
layout(constant_id = 25) const bool Y_ACROSS = false;

Address placeAcross(uint row, uint column) {
    uint pixel = takeDigit(row, p.yStride);
    return rowAddress(p.y, row * p.n + column, p.yStride, Y_TYPE) + Address(pixel) * sizeOf(Y_TYPE);
}
#endif

// `residual` may be `y` itself: each element is read by the invocation that then writes it.
void finishOne(uint row, uint column, float sum) {
    if (BIAS_TYPE != ABSENT && TAKES_BIAS) sum += loadOne(BIASES, column, BIAS_TYPE);
#ifdef PATCHES
    if (Y_ACROSS) {
        storeOne(placeAcross(row, column), 0, Y_TYPE, sum);
        return;
    }
#endif
    sum = activate(sum);
    if (RESIDUAL_TYPE != ABSENT)
        sum += loadOne(rowAddress(p.residual, row, p.residualStride, RESIDUAL_TYPE), column, RESIDUAL_TYPE);
    storeOne(rowAddress(p.y, row, p.yStride, Y_TYPE), column, Y_TYPE, sum);
}

#ifdef PATCHES
void finishAcross(uint row, uint column, vec4 sums) {
    if (column >= p.n) return;
    if (BIAS_TYPE != ABSENT) sums += loadFour(p.bias, column / 4, BIAS_TYPE);
    Address first = placeAcross(row, column);
    UNROLL for (uint i = 0; i < 4; i++)
        if (column + i < p.n) storeOne(rowAddress(first, i, p.yStride, Y_TYPE), 0, Y_TYPE, sums[i]);
}
#endif

// Four columns from a multiple of four; those past n are dropped.
void finishFour(uint row, uint column, vec4 sums) {
#ifdef PATCHES
    if (Y_ACROSS) {
        finishAcross(row, column, sums);
        return;
    }
#endif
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
