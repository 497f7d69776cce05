// An array as lines along one axis, each cut into segments. ALONG invocations share a segment, four elements at a time.
// A kernel defines the type Shared, and `join` for two of them, before it includes this file.

layout(constant_id = 1) const uint ALONG = 1;          // a power of two
layout(constant_id = 2) const bool ALONG_FIRST = true;  // neighbouring invocations share a line, and do not lie across
layout(constant_id = 3) const uint X_TYPE = F32;
layout(constant_id = 4) const uint X_ACCESS = STRIDED;
layout(constant_id = 5) const uint Y_TYPE = F32;
layout(constant_id = 6) const uint Y_ACCESS = STRIDED;
layout(constant_id = 10) const uint TURNS = 1;

layout(push_constant) uniform Arguments {
    Address x, y, first, second;  // each kernel says what the last two are
#ifdef PRODUCTS
    ivec4 firstStrides;
#endif
#if defined(IN_GROUPS) || defined(STATISTICS)
    Address means, scales;
#endif
#ifdef BACKWARD
    Address normed;
#endif
#ifdef IN_GROUPS
    Address parts;
    uint groupSize, groupParts;
#endif
    ivec4 xStrides, yStrides;     // along a line, then of the inner and outer axes
    uint lineLength, inner, outer, segments, segmentLength;
    float number;
} p;

const uint ACROSS = THREADS / ALONG, LANE_DISTANCE = ALONG_FIRST ? 1 : ACROSS, FAN = ALONG < 8 ? ALONG : 8;

shared Shared exchanged[THREADS];

uint lane, segment, start, end;  // `end` is `start` for an invocation past the last segment
uvec2 line;                      // its place on the inner and outer axes
bool exists;

void findSegment() {
    uint me = gl_LocalInvocationIndex, rest = groupIndex() * ACROSS + (ALONG_FIRST ? me / ALONG : me % ACROSS);
    lane = me / LANE_DISTANCE % ALONG;
    line.x = takeDigit(rest, p.inner);
    segment = takeDigit(rest, p.segments);
    line.y = min(rest, p.outer - 1);
    exists = rest < p.outer;
    start = segment * p.segmentLength;
    end = exists ? min(start + p.segmentLength, p.lineLength) : start;
}

Address placeIn(Address array, ivec4 strides, uint position, uint type) {
    i64vec3 distances = i64vec3(uvec3(position, line)) * strides.xyz;
    return moved(array, distances.x + distances.y + distances.z, type);
}

// Past the end it reads the segment's first four, so that no load needs a branch.
Four readX(uint at) {
    at = at < end ? at : start;
    return readFour(placeIn(p.x, p.xStrides, at, X_TYPE), p.xStrides.x, p.lineLength - at, X_TYPE, X_ACCESS);
}

void writeY(uint at, Four four) {
    writeFour(placeIn(p.y, p.yStrides, at, Y_TYPE), p.yStrides.x, end - at, Y_TYPE, Y_ACCESS, four);
}

// An invocation reads TURNS fours at once.
#define FOR_EACH_BATCH(first) for (uint first = start + 4 * lane; first < end; first += 4 * ALONG * TURNS)
#define FOR_EACH_TURN(turn) UNROLL for (uint turn = 0; turn < TURNS; turn++)

uint placeOf(uint first, uint turn) { return first + 4 * ALONG * turn; }

bool isInLine(uint at, uint i) { return at + (X_ACCESS == WHOLE ? 0 : i) < end; }

// Joins what a segment's invocations hold, in a fixed order. The whole workgroup must call it, and all get the result.
Shared joinLanes(Shared own) {
    if (ALONG == 1) return own;
    uint me = gl_LocalInvocationIndex;
    barrier();
    exchanged[me] = own;
    barrier();
    if (ALONG > FAN && lane < FAN) {
        UNROLL for (uint i = FAN; i < ALONG; i += FAN) own = join(own, exchanged[me + i * LANE_DISTANCE]);
        exchanged[me] = own;
    }
    if (ALONG > FAN) barrier();
    uint first = me - lane * LANE_DISTANCE;
    own = exchanged[first];
    UNROLL for (uint i = 1; i < FAN; i++) own = join(own, exchanged[first + i * LANE_DISTANCE]);
    return own;
}
