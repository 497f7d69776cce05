// Stands in for shaders/lanes/matrices.glsl. emulation.py puts before it the length of each matrix in a lane, and a
// function for the place (16 * row + column) of each element: A_LENGTH and placeInA, and likewise for B and SUMS.

#ifdef OWNS_B
#define Own float16_t[B_LENGTH]
#define Other float16_t[A_LENGTH]
#define PLACE_ALONG_K(e) placeInA(e)
#else
#define Own float16_t[A_LENGTH]
#define Other float16_t[B_LENGTH]
#define PLACE_ALONG_K(e) (placeInB(e) % 16 * 16 + placeInB(e) / 16)
#endif
#define Sums Sum[SUMS_LENGTH]

shared float16_t wholeA[THREADS / LANES * 256], wholeB[THREADS / LANES * 256];

Sums multiplyAAndB(float16_t a[A_LENGTH], float16_t b[B_LENGTH], Sums sums) {
    uint first = SUBGROUP * 256;
    barrier();
    for (uint e = 0; e < A_LENGTH; e++) wholeA[first + placeInA(e)] = a[e];
    for (uint e = 0; e < B_LENGTH; e++) wholeB[first + placeInB(e)] = b[e];
    barrier();
    // Lanes that hold copies must agree, or the hardware's result is undefined.
    float spoiled = 0;
    for (uint e = 0; e < A_LENGTH; e++) spoiled += float(wholeA[first + placeInA(e)] - a[e]) * 1e4;
    for (uint e = 0; e < B_LENGTH; e++) spoiled += float(wholeB[first + placeInB(e)] - b[e]) * 1e4;
    [[dont_unroll]] for (uint e = 0; e < SUMS_LENGTH; e++) {
        uint row = placeInSUMS(e) / 16, column = placeInSUMS(e) % 16;
        float sum = float(sums[e]) + (isnan(spoiled) ? 0 : spoiled);
        for (uint k = 0; k < DEPTH; k++) sum += float(wholeA[first + 16 * row + k]) * float(wholeB[first + 16 * k + column]);
        sums[e] = Sum(sum);
    }
    return sums;
}

#ifdef OWNS_B
Sums multiplyAdd(Own own, Other other, Sums sums) { return multiplyAAndB(other, own, sums); }
#else
Sums multiplyAdd(Own own, Other other, Sums sums) { return multiplyAAndB(own, other, sums); }
#endif

Sums noSums() {
    Sums sums;
    for (uint e = 0; e < SUMS_LENGTH; e++) sums[e] = Sum(0);
    return sums;
}

#define ALONG_K true
#define ACROSS_K false
#define LOAD_OTHER(fragment, array, first, pitch, alongK) for (uint e = 0; e < OTHER_LENGTH; e++) { \
    uvec2 at = uvec2(PLACE_ALONG_K(e) / 16, PLACE_ALONG_K(e) % 16); \
    at = alongK ? at : at.yx; \
    fragment[e] = unpackFloat2x16(array[(first) + at.x * (pitch) + at.y / 8][at.y / 2 % 4])[at.y % 2]; }
