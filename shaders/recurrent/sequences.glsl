// Where a sequence's tokens lie. `p.bounds` holds lengths or offsets, which are clamped to `p.tokens`.
#include "recurrent/tokens.glsl"

layout(constant_id = 1) const bool HAS_LENGTHS = false;
layout(constant_id = 2) const bool HAS_OFFSETS = false;

// Tokens from `start` to `end` of a row of the batch are real. The others from `before` to `after` are the padding
// whose zeros this sequence writes.
struct Sequence { uint row, before, start, end, after; };

uint boundAt(uint index) { return uint(clamp(int(Words(p.bounds).at[index]), 0, int(p.tokens))); }

Sequence sequenceAt(uint index) {
    if (!HAS_OFFSETS) return Sequence(index, 0, 0, HAS_LENGTHS ? boundAt(index) : p.tokens, p.tokens);
    uint start = boundAt(index), end = max(boundAt(index + 1), start);
    return Sequence(0, index == 0 ? 0 : start, start, end, index == p.sequences - 1 ? p.tokens : end);
}

// Only its tokens from `first` up to `last`, for a call that is cut into several dispatches.
Sequence partOf(Sequence s, uint first, uint last) {
    uvec4 cut = clamp(uvec4(s.before, s.start, s.end, s.after), first, last);
    return Sequence(s.row, cut.x, cut.y, cut.z, cut.w);
}

uint paddingOf(Sequence s) { return (s.start - s.before) + (s.after - s.end); }

uint paddingToken(Sequence s, uint i) { return s.before + i < s.start ? s.before + i : s.before + i + s.end - s.start; }
