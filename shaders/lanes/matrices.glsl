// The driver's matrices behind lanes.glsl. Tests put an emulation in this file's place.

#ifdef OWNS_B
#define Own coopmat<float16_t, gl_ScopeSubgroup, DEPTH, OWN_HEIGHT, gl_MatrixUseB>
#define Other coopmat<float16_t, gl_ScopeSubgroup, OTHER_HEIGHT, DEPTH, gl_MatrixUseA>
#define Sums coopmat<Sum, gl_ScopeSubgroup, OTHER_HEIGHT, OWN_HEIGHT, gl_MatrixUseAccumulator>
#define ALONG_K gl_CooperativeMatrixLayoutRowMajor
#define ACROSS_K gl_CooperativeMatrixLayoutColumnMajor
Sums multiplyAdd(Own own, Other other, Sums sums) { return coopMatMulAdd(other, own, sums); }
#else
#define Own coopmat<float16_t, gl_ScopeSubgroup, OWN_HEIGHT, DEPTH, gl_MatrixUseA>
#define Other coopmat<float16_t, gl_ScopeSubgroup, DEPTH, OTHER_HEIGHT, gl_MatrixUseB>
#define Sums coopmat<Sum, gl_ScopeSubgroup, OWN_HEIGHT, OTHER_HEIGHT, gl_MatrixUseAccumulator>
#define ALONG_K gl_CooperativeMatrixLayoutColumnMajor
#define ACROSS_K gl_CooperativeMatrixLayoutRowMajor
Sums multiplyAdd(Own own, Other other, Sums sums) { return coopMatMulAdd(own, other, sums); }
#endif

Sums noSums() { return Sums(0); }

// From a shared array of pieces, whose rows are `pitch` apart and run along k (ALONG_K) or across it.
#define LOAD_OTHER(fragment, array, first, pitch, direction) coopMatLoad(fragment, array, first, pitch, direction)
