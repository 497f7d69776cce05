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
    // Within each FAN lanes, and then over the totals of those.
    barrier();
    exchanged[me] = own;
    barrier();
    UNROLL for (uint i = 0; i + 1 < FAN; i++)
        if (i < lane % FAN) before = join(before, exchanged[me + (i - lane % FAN) * LANE_DISTANCE]);
    if (lane % FAN == FAN - 1) exchanged[me] = join(before, own);
    barrier();
    Shared inFan = before;
    total = NOTHING;
    UNROLL for (uint fan = 0; fan < ALONG / FAN; fan++) {
        if (fan == lane / FAN) before = join(total, inFan);
        total = join(total, exchanged[me + (fan * FAN + FAN - 1 - lane) * LANE_DISTANCE]);
    }
}

// `carried` is the total of all that comes before this turn.
void scanTurn(Four four, uint at, inout Shared carried) {
    Shared running[4], before, total;
    running[0] = termOf(four, at, 0);
    UNROLL for (uint i = 1; i < 4; i++) running[i] = join(running[i - 1], termOf(four, at, i));
    scanLanes(running[3], before, total);
    before = join(carried, before);
    UNROLL for (uint i = 0; i < 4; i++) setBits(four, i, storedBits(valueOfTotal(join(before, running[i])), Y_TYPE));
    if (at < end) writeY(at, four);
    carried = join(carried, total);
}

void main() {
    findSegment();
    Shared carried = NOTHING;
    if (CARRIES) {
        int64_t previous = (int64_t(line.y) * p.segments + max(segment, 1) - 1) * p.inner + line.x;
        if (segment > 0) carried = readOne(moved(p.first, previous, TOTAL_TYPE), TOTAL_TYPE);
    }
    // Every invocation takes every turn, because of the barriers.
    for (uint done = 0; done < p.segmentLength; done += 4 * ALONG * TURNS) {
        uint first = start + done + 4 * lane;
        Four fours[TURNS];
        FOR_EACH_TURN(turn) fours[turn] = readX(placeOf(first, turn));
        EACH_OF_8(turn, TURNS, scanTurn(fours[turn], placeOf(first, turn), carried))
    }
}
