// The scales of `scaled_mm`'s operands. Those that vary along k multiply blocks of it, and the others whole sums.

// As Scaling in vkgemm/_plan/matmul/problem.py. An immediate scale is in the bits of its address.
const uint IMMEDIATE = 0, PER_TENSOR = 1, PER_ROW = 2, ROW_BLOCKS = 3, TILE_BLOCKS = 4;
const uint SCALE_BLOCK = 128;

layout(constant_id = 35) const uint X_SCALING = IMMEDIATE;
layout(constant_id = 36) const uint W_SCALING = IMMEDIATE;

// For element `at` of a row of length k. Past the end, it is the last block's.
float blockScale(Address scales, uint scaling, uint row, uint at, uint k) {
    if (scaling < ROW_BLOCKS) return 1;
    Address start = rowAddress(scales, scaling == TILE_BLOCKS ? row / SCALE_BLOCK : row, ceilDiv(k, SCALE_BLOCK), F32);
    return loadOne(start, min(at, k - 1) / SCALE_BLOCK, F32);
}

float rowScale(Address scales, uint scaling, uint row) {
    if (scaling == IMMEDIATE) return uintBitsToFloat(uint(scales));
    return scaling < ROW_BLOCKS ? loadOne(scales, scaling == PER_ROW ? row : 0, F32) : 1;
}

// sum * scales.x * scales.y * 2^shift. No order of these products suits every range, so the powers of two go last.
float scaledResult(float sum, vec2 scales, int shift) {
    precise float both = scales.x * scales.y;
    [[dont_flatten]] if (exponentOf(both) - 64 >= 128) both = takePower(scales.x, shift) * takePower(scales.y, shift);
    precise float product = sum * both;
    return unscaleResult(product, shift);
}
