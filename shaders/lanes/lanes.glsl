// Matrices built from, and read into, a lane's own registers, in whatever order find_lanes.comp saw on the device.
//
// A product is sums[r, s] += own[r, k] * other[s, k]. `own` is the operand of which a lane holds one or two rows, and
// it holds the same rows of the sums. That is A on NVIDIA, and B on AMD and Intel (OWNS_B). ROW_LANES lanes share a
// row: each has a part of its sums and, unless they all hold copies, a part of its k.
// vkgemm/_plan/atom.py gives the constants. The defaults are NVIDIA's.

layout(constant_id = 40) const uint LANES = 32;
layout(constant_id = 41) const uint OWN_HEIGHT = 16;
layout(constant_id = 42) const uint OTHER_HEIGHT = 8;
layout(constant_id = 43) const uint DEPTH = 16;
layout(constant_id = 44) const uint FRAGMENT_ROWS = 2;  // of `own`, in each lane
layout(constant_id = 45) const uint LANE_DEPTH = 4;     // a lane's elements of each such row
layout(constant_id = 46) const uint OTHER_LENGTH = 4;   // a lane's elements of `other`
layout(constant_id = 47) const bool ROWS_FIRST = false;  // neighbouring lanes have different rows
layout(constant_id = 48) const uint OWN_ROW_STRIDE = 4;  // elements from a lane's first row to its second
layout(constant_id = 49) const uint SUM_ROW_STRIDE = 2;
// Tables for MOVE_BITS. They give the k of an element of `own`, the row of `other` behind a sum, and the k at which
// a row of sums comes back as `own`.
layout(constant_id = 50) const uint DEPTH_TABLE = 0x2130;
layout(constant_id = 51) const uint OTHER_ROW_TABLE = 0x210;
layout(constant_id = 52) const uint VALUE_ROW_TABLE = 0x3210;
layout(constant_id = 53) const bool MIRRORED = true;     // a lane holds the same k of `other` as of `own`
layout(constant_id = 54) const bool TRANSPOSES = false;  // the driver keeps `own`, of 8x8, with a lane for each k

const uint ROW_SPAN = OWN_HEIGHT / FRAGMENT_ROWS, ROW_LANES = LANES / ROW_SPAN, K_LANES = DEPTH / LANE_DEPTH;
const uint ROW_SUMS = OTHER_HEIGHT / ROW_LANES, SUM_LENGTH = FRAGMENT_ROWS * ROW_SUMS;
const uint ROW_WORDS = LANE_DEPTH / 2, PART_STRIDE = ROWS_FIRST ? ROW_SPAN : 1;

#include "lanes/matrices.glsl"

// The lane's first row of `own`; its second is ROW_SPAN further on.
uint ownRow() { return ROWS_FIRST ? gl_SubgroupInvocationID % ROW_SPAN : gl_SubgroupInvocationID / ROW_LANES; }
uint rowPart() { return ROWS_FIRST ? gl_SubgroupInvocationID / ROW_SPAN : gl_SubgroupInvocationID % ROW_LANES; }
uint kPart() { return K_LANES > 1 ? rowPart() : 0; }

// The k of the lane's element `i` of a row of `own`.
uint depthOf(uint i) { return MOVE_BITS(kPart() * LANE_DEPTH, DEPTH_TABLE) + MOVE_BITS(i, DEPTH_TABLE); }

// The row of `other` behind the lane's sum `s` of a row.
uint otherRowOf(uint s) { return MOVE_BITS(rowPart() * ROW_SUMS, OTHER_ROW_TABLE) + MOVE_BITS(s, OTHER_ROW_TABLE); }

// Up to sixteen float16 values, two to a word.
struct Sixteen { uvec4 front, back; };

uint wordOf(Sixteen words, uint i) { return i % 8 < 4 ? words.front[i % 4] : words.back[i % 4]; }

Sixteen wordsFrom(Sixteen words, uint first) {
    return first == 2 ? Sixteen(uvec4(words.front.zw, 0, 0), words.back) : Sixteen(words.back, words.back);
}

// Exchanges the eight lanes with their eight elements, a bit of the numbers at a time.
uvec4 transposed(uvec4 words) {
    uint lane = gl_SubgroupInvocationID;
    uvec2 taken = subgroupShuffleXor(lane / 4 == 0 ? words.zw : words.xy, 4);
    words = lane / 4 == 0 ? uvec4(words.xy, taken) : uvec4(taken, words.zw);
    taken = subgroupShuffleXor(lane / 2 % 2 == 0 ? words.yw : words.xz, 2);
    words = lane / 2 % 2 == 0 ? uvec4(words.xz, taken).xzyw : uvec4(taken, words.yw).xzyw;
    uvec4 neighbours = subgroupShuffleXor(words, 1);
    return lane % 2 == 0 ? (words & 0xFFFFu) | neighbours << 16 : (words & 0xFFFF0000u) | neighbours >> 16;
}

// Indices of elements must be constants. One past the end is never run, but must not name an element that is absent.
#define ELEMENT(n, perRow, stride) (((n) % (perRow) / (stride) * (stride) * FRAGMENT_ROWS + (n) % (perRow) % (stride) \
    + (n) / (perRow) % FRAGMENT_ROWS * (stride)))
#define EIGHT_TIMES(ACTION) ACTION(0) ACTION(1) ACTION(2) ACTION(3) ACTION(4) ACTION(5) ACTION(6) ACTION(7)

#define SET_OWN(i) if (i < FRAGMENT_ROWS * ROW_WORDS) { \
    f16vec2 pair = unpackFloat2x16(i < ROW_WORDS ? wordOf(upper, i) : wordOf(lower, i % ROW_WORDS)); \
    fragment[ELEMENT(2 * i, LANE_DEPTH, OWN_ROW_STRIDE)] = pair.x; \
    fragment[ELEMENT(2 * i + 1, LANE_DEPTH, OWN_ROW_STRIDE)] = pair.y; }

// From the lane's elements of its first row, and of its second if it has one.
Own ownFragment(Sixteen upper, Sixteen lower) {
    Own fragment;
    if (TRANSPOSES) upper.front = transposed(upper.front);
    EIGHT_TIMES(SET_OWN)
    return fragment;
}

#define SET_OTHER(i) if (2 * i < OTHER_LENGTH) { \
    fragment[2 * i % OTHER_LENGTH] = unpackFloat2x16(wordOf(words, i)).x; \
    fragment[2 * i % OTHER_LENGTH + 1] = unpackFloat2x16(wordOf(words, i)).y; }

Other otherFragment(Sixteen words) {
    Other fragment;
    EIGHT_TIMES(SET_OTHER)
    return fragment;
}

// Value r * ROW_SUMS + s is the lane's sum `s` of its row `r`.
#define GET_SUM(n) if (n < SUM_LENGTH) values[n / 4][n % 4] = float(sums[ELEMENT(n, ROW_SUMS, SUM_ROW_STRIDE)]);
#define SET_SUM(n) if (n < SUM_LENGTH) sums[ELEMENT(n, ROW_SUMS, SUM_ROW_STRIDE)] = Sum(values[n / 4][n % 4]);

Eight valuesOf(Sums sums) {
    Eight values = Eight(0);
    EIGHT_TIMES(GET_SUM)
    return values;
}

Sums sumsOf(Eight values) {
    Sums sums;
    EIGHT_TIMES(SET_SUM)
    return sums;
}
