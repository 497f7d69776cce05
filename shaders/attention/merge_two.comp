#version 460
// merge_attention: combines two contiguous results over different keys by their log-sum-exps.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "attention/softmax.glsl"

layout(constant_id = 1) const uint A_TYPE = F32;
layout(constant_id = 2) const uint B_TYPE = F32;

layout(push_constant) uniform Arguments {
    Address a, aLse, b, bLse, result, lse;
    uint rows, dv;
} p;

void main() {
    uint width = max(p.dv, 1), index = groupIndex() * THREADS + gl_LocalInvocationIndex, row = index / width;
    if (row >= p.rows) return;
    float aLse = loadOne(p.aLse, row, F32), bLse = loadOne(p.bLse, row, F32);
    Softmax whole = withSink(withSink(NO_KEYS, aLse), bLse);
    if (index % width == 0) storeOne(p.lse, row, F32, logSumOf(whole));
    if (p.dv == 0) return;
    // A side with no keys adds nothing, whatever its values hold.
    float aShare = shareOf(aLse, whole), bShare = shareOf(bLse, whole);
    float a = aShare == 0 ? 0 : aShare * loadOne(rowAddress(p.a, index, 1, A_TYPE), 0, A_TYPE);
    float b = bShare == 0 ? 0 : bShare * loadOne(rowAddress(p.b, index, 1, B_TYPE), 0, B_TYPE);
    storeOne(rowAddress(p.result, index, 1, A_TYPE), 0, A_TYPE, a + b);
}
