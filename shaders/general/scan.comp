#version 460
// Running totals along each line. With several segments, `first` has those of the segments: [outer, segments, inner].
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/totals.glsl"

layout(constant_id = 9) const bool CARRIES = false;

// The total of the lanes before this one, and of them all. The whole workgroup must call it.
void scanLanes(Shared own, out Shared before, out Shared total) {
    before = NOTHING;
    total = own;
    if (ALONG == 1) return;
    uint me = gl_LocalInvocationIndex;
    barrier();
    exchanged[me] = own;
    UNROLL for (uint reach = 1; reach < ALONG; reach *= 2) {
        barrier();
        if (lane >= reach) own = join(exchanged[me - reach * LANE_DISTANCE], own);
        barrier();
        exchanged[me] = own;
    }
    barrier();
    if (lane > 0) before = exchanged[me - LANE_DISTANCE];
    total = exchanged[me + (ALONG - 1 - lane) * LANE_DISTANCE];
}

void main() {
    findSegment();
    Shared carried = NOTHING;
    if (CARRIES) {
        int64_t previous = (int64_t(line.y) * p.segments + max(segment, 1) - 1) * p.inner + line.x;
        if (segment > 0) carried = readOne(moved(p.first, previous, TOTAL_TYPE), TOTAL_TYPE);
    }
    // Every invocation takes every turn, because of the barriers.
    for (uint done = 0; done < p.segmentLength; done += 4 * ALONG) {
        uint at = start + done + 4 * lane;
        Four four = Four(uvec4(0), uvec4(0));
        if (at < end) four = readX(at);
        Shared running[4], before, total;
        running[0] = termOf(four, at, 0);
        UNROLL for (uint i = 1; i < 4; i++) running[i] = join(running[i - 1], termOf(four, at, i));
        scanLanes(running[3], before, total);
        UNROLL for (uint i = 0; i < 4; i++)
            setBits(four, i, storedBits(valueOf(join(carried, join(before, running[i])), TOTAL_TYPE), Y_TYPE));
        if (at < end) writeY(at, four);
        carried = join(carried, total);
    }
}
