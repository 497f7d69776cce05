// What a product kernel does to x first, as in vkgemm/_plan/matmul/prologue.py. A gate has x's type and strides.

const uint NO_PROLOGUE = 0, RMS_NORM = 1, GATE = 2;
layout(constant_id = 14) const uint PROLOGUE = NO_PROLOGUE;
layout(constant_id = 15) const uint PROLOGUE_TYPE = F32;
layout(constant_id = 16) const uint EPS_BITS = 0;

// The norm's weights, or the gates, for a row of x.
#define prologueOf(row) (p.prologue + (PROLOGUE == GATE ? (row) - p.x : 0))
