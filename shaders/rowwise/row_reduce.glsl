// Combines a value from each of a row's ROW_THREADS invocations, in a fixed order and with no subgroup operations.
// A kernel defines the type Reduced, and `combine`, before it includes this file.

layout(constant_id = 1) const uint ROW_THREADS = 64;  // a power of two
const uint FAN = ROW_THREADS < 16 ? ROW_THREADS : 16;

shared Reduced firstRound[THREADS], secondRound[THREADS];

uint rowLane() { return gl_LocalInvocationIndex % ROW_THREADS; }
uint rowIndex() { return groupIndex() * (THREADS / ROW_THREADS) + gl_LocalInvocationIndex / ROW_THREADS; }

// The whole workgroup must call it. Every invocation gets its row's result.
Reduced reduceRow(Reduced own) {
    uint me = gl_LocalInvocationIndex, first = me - rowLane();
    firstRound[me] = own;
    barrier();
    if (rowLane() < FAN) {
        UNROLL for (uint i = FAN; i < ROW_THREADS; i += FAN) own = combine(own, firstRound[me + i]);
        secondRound[me] = own;
    }
    barrier();
    own = secondRound[first];
    UNROLL for (uint i = 1; i < FAN; i++) own = combine(own, secondRound[first + i]);
    return own;
}
