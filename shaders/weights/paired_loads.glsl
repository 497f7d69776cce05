// A quad reads 128 bytes of a row with two loads for each lane. If those two are neighbours, the first asks for the
// whole cache line. The cache serves two quads at once, so every other quad swaps its loads to use the other banks.

layout(constant_id = 12) const bool PAIRED = false;

bool swapsLoads() { return PAIRED && gl_LocalInvocationIndex / 4 % 2 == 1; }

// Which of its loads a lane makes in place `i`.
uint swappedLoad(uint i) { return i ^ uint(swapsLoads()); }

// Apply it when the words are used, or it would wait for the loads.
uvec4 unswapped(uvec4 own, uvec4 neighbour) { return mix(own, neighbour, bvec4(swapsLoads())); }
