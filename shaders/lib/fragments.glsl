// 16x8x16 matrices built from, and read into, a lane's own registers.
// Vulkan does not say which lane holds which element. These functions hold where lane 4 * g + q has
//   of A:    rows g and g + 8,  columns 2q, 2q + 1, 2q + 8 and 2q + 9;
//   of B:    those four rows,   column g;
//   of sums: rows g and g + 8,  columns 2q and 2q + 1.
// find_lanes.comp checks that on the device, and finds the order of each lane's elements: one hex digit for each.

layout(constant_id = 40) const uint A_ORDER = 0x76543210;
layout(constant_id = 41) const uint B_ORDER = 0x3210;
layout(constant_id = 42) const uint SUMS_ORDER = 0x3210;

#define FragmentA coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define FragmentB coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB>
#define FragmentSums coopmat<Sum, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>

// Each word is two float16 values: `upper` is row g, `lower` is row g + 8.
FragmentA fragmentA(uvec2 upper, uvec2 lower) {
    FragmentA fragment;
    uvec4 words = uvec4(upper, lower);
    UNROLL for (uint i = 0; i < 8; i++) fragment[bitsOf(A_ORDER, 4 * i, 4)] = unpackFloat2x16(words[i / 2])[i % 2];
    return fragment;
}

FragmentB fragmentB(uvec2 words) {
    FragmentB fragment;
    UNROLL for (uint i = 0; i < 4; i++) fragment[bitsOf(B_ORDER, 4 * i, 4)] = unpackFloat2x16(words[i / 2])[i % 2];
    return fragment;
}

// xy is row g, zw is row g + 8.
vec4 sumsOf(FragmentSums fragment) {
    vec4 sums;
    UNROLL for (uint i = 0; i < 4; i++) sums[i] = float(fragment[bitsOf(SUMS_ORDER, 4 * i, 4)]);
    return sums;
}

FragmentSums fragmentSums(vec4 sums) {
    FragmentSums fragment;
    UNROLL for (uint i = 0; i < 4; i++) fragment[bitsOf(SUMS_ORDER, 4 * i, 4)] = Sum(sums[i]);
    return fragment;
}

FragmentSums multiplyAdd(FragmentA a, FragmentB b, FragmentSums sums) { return coopMatMulAdd(a, b, sums); }
