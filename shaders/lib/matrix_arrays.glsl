// For kernels that index arrays of matrices in EACH_OF_n. RADV 26.1 crashes on a constant index past the end of such
// an array, even in a branch that is never taken, so the unused copies of the body get the index 0.
#undef AT
#define AT(i, value, count, body) if (value < count) { uint i = value < count ? value : 0; body; }
