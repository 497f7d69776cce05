#version 460
// A chain of elementwise steps, which its constants describe. The driver's own compiler turns that into straight code.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"
#include "general/steps.glsl"
#include "general/walk.glsl"

// A step's fields, from its lowest bit: the operation (8 bits), three operands (5 each), the result's type (4), and
// whether it works on floats. Operands number the eight inputs, and then the steps.
layout(constant_id = 7) const uint STEP_COUNT = 1;
layout(constant_id = 8) const uint TURNS = 1;  // fours that an invocation reads at once, to keep memory busy
layout(constant_id = 10) const uint STEP_0 = 0;
layout(constant_id = 11) const uint STEP_1 = 0;
layout(constant_id = 12) const uint STEP_2 = 0;
layout(constant_id = 13) const uint STEP_3 = 0;
layout(constant_id = 14) const uint STEP_4 = 0;
layout(constant_id = 15) const uint STEP_5 = 0;
layout(constant_id = 16) const uint STEP_6 = 0;
layout(constant_id = 17) const uint STEP_7 = 0;
layout(constant_id = 18) const uint STEP_8 = 0;
layout(constant_id = 19) const uint STEP_9 = 0;
layout(constant_id = 20) const uint STEP_10 = 0;
layout(constant_id = 21) const uint STEP_11 = 0;
layout(constant_id = 22) const uint STEP_12 = 0;
layout(constant_id = 23) const uint STEP_13 = 0;
layout(constant_id = 24) const uint STEP_14 = 0;
layout(constant_id = 25) const uint STEP_15 = 0;

Value values[8 + 16];

// Each step is rounded to its own type, so that fusing changes no result. The store rounds the last.
void run(uint number, uint step) {
    uint type = bitsOf(step, 23, 4);
    Value result = takeStep(bitsOf(step, 0, 8), bitsOf(step, 27, 1) != 0, type,
                            values[bitsOf(step, 8, 5)], values[bitsOf(step, 13, 5)], values[bitsOf(step, 18, 5)]);
    // NVIDIA's compiler would drop a rounding to float16 that it can see being undone.
    uvec2 bits = storedBits(result, type) | uvec2(type == F16 ? HIDDEN_ZERO : 0, 0);
    values[8 + number] = number + 1 == STEP_COUNT ? result : valueOf(bits, type);
}

#define RUN(number) if (number < STEP_COUNT) run(number, STEP_##number);

Four fours[TURNS * 8];

Four resultsOf(uint turn) {
    Four results = Four(uvec4(0), uvec4(0));
    UNROLL for (uint i = 0; i < 4; i++) {
        UNROLL for (uint slot = 0; slot < INPUTS; slot++)
            values[slot] = valueOf(bitsAt(fours[turn * 8 + slot], i), typeOf(slot));
        RUN(0)
#if MOST_STEPS > 1  // Mesa inlines every step before it drops the unused ones, which takes a tenth of a second each
        RUN(1) RUN(2) RUN(3)
#endif
#if MOST_STEPS > 4
        RUN(4) RUN(5) RUN(6) RUN(7)
#endif
#if MOST_STEPS > 8
        RUN(8) RUN(9) RUN(10) RUN(11) RUN(12) RUN(13) RUN(14) RUN(15)
#endif
        setBits(results, i, storedBits(values[7 + STEP_COUNT], Y_TYPE));
    }
    return results;
}

void main() {
    Address targets[TURNS];
    uint counts[TURNS];
    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
        bool exists = findPlace((groupIndex() * TURNS + turn) * THREADS + gl_LocalInvocationIndex);
        UNROLL for (uint slot = 0; slot < INPUTS; slot++) fours[turn * 8 + slot] = readInput(slot);
        targets[turn] = y;
        counts[turn] = exists ? count : 0;
    }
    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
        Four results = resultsOf(turn);
        if (counts[turn] > 0) writeFour(targets[turn], p.yStep, counts[turn], Y_TYPE, Y_ACCESS, results);
    }
}
