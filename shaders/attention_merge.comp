#version 460
// Merges the parts into which the keys were split, and adds the sinks. A workgroup does 4 * COLUMN_THREADS columns
// of one row; its other invocations share out the parts.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "attention/softmax.glsl"

layout(constant_id = 1) const uint RESULT_TYPE = F32;
layout(constant_id = 2) const uint COLUMN_THREADS = 8;
layout(constant_id = 3) const bool HAS_SINKS = false;

layout(push_constant) uniform Arguments {
    Address values, softmaxes, result, lse, sinks;  // values: [rows, parts, dv]; softmaxes: [rows, parts]
    uint rows, parts, dv, heads, queries;
    uint batchStride, headStride, rowStride;
    float sumScale;  // takes the float16 kernels' TOP_POWER out of their sums
} p;

const uint PART_THREADS = THREADS / COLUMN_THREADS, LOADS_IN_FLIGHT = 4;

shared vec4 threadSums[THREADS];
shared Softmax threadSoftmaxes[THREADS];

Softmax softmax = NO_KEYS;
vec4 sums = vec4(0);

void add(Softmax part, vec4 weighted) {
    sums *= raiseTop(softmax, part.top);
    float share = exp(part.top - softmax.top);
    softmax.sum += share * part.sum;
    sums += share * weighted;
}

void main() {
    uint stretches = ceilDiv(p.dv, 4 * COLUMN_THREADS), row = groupIndex() / stretches, me = gl_LocalInvocationIndex;
    if (row >= p.rows) return;
    uint four = min(groupIndex() % stretches * COLUMN_THREADS + me % COLUMN_THREADS, p.dv / 4 - 1);
    Address values = rowAddress(p.values, row, p.parts * p.dv, F32);
    Address softmaxes = rowAddress(p.softmaxes, row, 2 * p.parts, F32);
    for (uint first = me / COLUMN_THREADS; first < p.parts; first += LOADS_IN_FLIGHT * PART_THREADS) {
        UNROLL for (uint i = 0; i < LOADS_IN_FLIGHT; i++) {
            uint wanted = first + i * PART_THREADS, part = min(wanted, p.parts - 1);
            vec2 pair = uintBitsToFloat(Words2(softmaxes).at[part]);
            float sum = wanted < p.parts ? pair.y * p.sumScale : 0;
            add(Softmax(pair.x, sum), sum * loadFour(values, part * (p.dv / 4) + four, F32));
        }
    }
    UNROLL for (uint span = THREADS / 2; span >= COLUMN_THREADS; span /= 2) {
        if (me >= span && me < 2 * span) {
            threadSums[me] = sums;
            threadSoftmaxes[me] = softmax;
        }
        barrier();
        if (me < span) add(threadSoftmaxes[me + span], threadSums[me + span]);
    }
    if (me >= COLUMN_THREADS) return;

    uint query = row % p.queries, head = row / p.queries % p.heads, batch = row / p.queries / p.heads;
    Softmax whole = HAS_SINKS ? withSink(softmax, loadOne(p.sinks, head, F32)) : softmax;
    Address target =
        rowAddress(rowAddress(p.result, batch, p.batchStride, RESULT_TYPE), head, p.headStride, RESULT_TYPE);
    storeFour(rowAddress(target, query, p.rowStride, RESULT_TYPE), four, RESULT_TYPE,
              sums * shareOf(softmax.top, whole));
    if (p.lse != 0 && four == 0) storeOne(p.lse, row, F32, logSumOf(whole));
}
