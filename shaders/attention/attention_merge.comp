#version 460
// Merges the parts into which the keys were split, and adds the sinks. A workgroup does 4 * COLUMN_THREADS columns
// of one row; its other invocations share out the parts.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "attention/schedule.glsl"
#include "attention/softmax.glsl"

layout(constant_id = 1) const uint RESULT_TYPE = F32;
layout(constant_id = 2) const uint COLUMN_THREADS = 8;
layout(constant_id = 3) const bool HAS_SINKS = false;
layout(constant_id = 4) const bool V_SCALED = false;
layout(constant_id = 5) const bool SCHEDULED = false;  // the rows are those of the queries in `merges`

layout(push_constant) uniform Arguments {
    Address values;     // [rows, parts, dv]
    Address softmaxes;  // [rows, parts, dv / vPart, 4], since each vPart columns have a shift of their own
    Address result, lse, sinks, merges;
    uint groups, parts, dv, vPart, heads, queries;
    uint batchStride, headStride, rowStride;
    float sumScale;  // takes the float16 kernels' TOP_POWER out of their sums
} p;

const uint PART_THREADS = THREADS / COLUMN_THREADS, LOADS_IN_FLIGHT = 4;

shared vec4 threadSums[THREADS];
shared vec3 threadFacts[THREADS];

Softmax softmax;
vec4 sums;
float shift;  // the sums are 2^shift too small, which keeps them in range (attention/ranges.glsl)

// `facts` are the part's top score, its sum of weights, and its shift.
void add(vec3 facts, vec4 weighted) {
    float shrink = raiseTop(softmax, facts.x, 1), share = exp(facts.x - softmax.top);
    softmax.sum += share * facts.y;
    if (V_SCALED) {
        float highest = max(shift, facts.z);
        shrink *= powerOfTwo(int(shift - highest));
        share *= powerOfTwo(int(facts.z - highest));
        shift = highest;
    }
    sums = sums * shrink + share * weighted;
}

void mergeStretch(uint batch, uint head, uint query, uint stretch, uint64_t firstPart, uint parts) {
    softmax = NO_KEYS;
    sums = vec4(0);
    shift = -126;
    uint me = gl_LocalInvocationIndex, four = min(stretch * COLUMN_THREADS + me % COLUMN_THREADS, p.dv / 4 - 1);
    uint vParts = ceilDiv(p.dv, p.vPart);
    Address values = p.values + firstPart * p.dv * 4;
    Address softmaxes = p.softmaxes + (firstPart * vParts + 4 * four / p.vPart) * 16;
    for (uint first = me / COLUMN_THREADS; first < parts; first += LOADS_IN_FLIGHT * PART_THREADS) {
        UNROLL for (uint i = 0; i < LOADS_IN_FLIGHT; i++) {
            uint wanted = first + i * PART_THREADS, part = min(wanted, parts - 1);
            vec3 facts = loadFour(softmaxes, part * vParts, F32).xyz;
            facts.y = wanted < parts ? facts.y * p.sumScale : 0;
            add(facts, facts.y * loadFour(values, part * (p.dv / 4) + four, F32));
        }
    }
    UNROLL for (uint span = THREADS / 2; span >= COLUMN_THREADS; span /= 2) {
        if (me >= span && me < 2 * span) {
            threadSums[me] = sums;
            threadFacts[me] = vec3(softmax.top, softmax.sum, shift);
        }
        barrier();
        if (me < span) add(threadFacts[me + span], threadSums[me + span]);
    }
    if (me >= COLUMN_THREADS) return;

    Softmax whole = HAS_SINKS ? withSink(softmax, loadOne(p.sinks, head, F32)) : softmax;
    Address target =
        rowAddress(rowAddress(p.result, batch, p.batchStride, RESULT_TYPE), head, p.headStride, RESULT_TYPE);
    precise vec4 means = sums * shareOf(softmax.top, whole);
    UNROLL for (uint i = 0; V_SCALED && i < 4; i++) means[i] = unscaleResult(means[i], int(shift));
    storeFour(rowAddress(target, query, p.rowStride, RESULT_TYPE), four, RESULT_TYPE, means);
    if (p.lse != 0 && four == 0) storeOne(p.lse, (batch * p.heads + head) * p.queries + query, F32, logSumOf(whole));
}

void main() {
    uint stretches = ceilDiv(p.dv, 4 * COLUMN_THREADS), index = groupIndex();
    if (index >= p.groups) return;
    if (!SCHEDULED) {
        uint stretch = takeDigit(index, stretches), row = index;
        uint query = takeDigit(index, p.queries), head = takeDigit(index, p.heads);
        mergeStretch(index, head, query, stretch, uint64_t(row) * p.parts, p.parts);
        return;
    }
    // The host knows only a bound, which is often far off. So a few workgroups take turns.
    for (uint end = Merges(p.merges).count * p.heads * stretches; index < end; index += p.groups) {
        uint digits = index, stretch = takeDigit(digits, stretches), head = takeDigit(digits, p.heads);
        Merge merge = Merges(p.merges).at[digits];
        uint64_t firstPart = uint64_t(merge.firstPart) * p.heads + head * merge.parts;
        mergeStretch(merge.plane, head, merge.query, stretch, firstPart, merge.parts);
        barrier();
    }
}
