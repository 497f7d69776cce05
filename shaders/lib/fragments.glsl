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

#define ELEMENT(fragment, order, i) fragment[(order >> 4 * (i)) & 15]
#define SET_PAIR(fragment, order, i, word) \
    ELEMENT(fragment, order, i) = unpackFloat2x16(word).x; ELEMENT(fragment, order, i + 1) = unpackFloat2x16(word).y

// Each word is two float16 values: `upper` is row g, `lower` is row g + 8.
FragmentA fragmentA(uvec2 upper, uvec2 lower) {
    FragmentA fragment;
    SET_PAIR(fragment, A_ORDER, 0, upper.x);
    SET_PAIR(fragment, A_ORDER, 2, upper.y);
    SET_PAIR(fragment, A_ORDER, 4, lower.x);
    SET_PAIR(fragment, A_ORDER, 6, lower.y);
    return fragment;
}

FragmentB fragmentB(uvec2 words) {
    FragmentB fragment;
    SET_PAIR(fragment, B_ORDER, 0, words.x);
    SET_PAIR(fragment, B_ORDER, 2, words.y);
    return fragment;
}

// xy is row g, zw is row g + 8.
vec4 sumsOf(FragmentSums sums) {
    return vec4(ELEMENT(sums, SUMS_ORDER, 0), ELEMENT(sums, SUMS_ORDER, 1),
                ELEMENT(sums, SUMS_ORDER, 2), ELEMENT(sums, SUMS_ORDER, 3));
}

FragmentSums fragmentSums(vec4 values) {
    FragmentSums sums;
    ELEMENT(sums, SUMS_ORDER, 0) = Sum(values.x);
    ELEMENT(sums, SUMS_ORDER, 1) = Sum(values.y);
    ELEMENT(sums, SUMS_ORDER, 2) = Sum(values.z);
    ELEMENT(sums, SUMS_ORDER, 3) = Sum(values.w);
    return sums;
}

// From a shared array of pieces, whose rows are `pitch` apart and run along k (ALONG_K) or across it.
#define ALONG_K gl_CooperativeMatrixLayoutColumnMajor
#define ACROSS_K gl_CooperativeMatrixLayoutRowMajor
#define LOAD_B(fragment, array, first, pitch, direction) coopMatLoad(fragment, array, first, pitch, direction)

FragmentSums multiplyAdd(FragmentA a, FragmentB b, FragmentSums sums) { return coopMatMulAdd(a, b, sums); }
