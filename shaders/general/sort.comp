#version 460
// One pass of a stable merge sort of contiguous rows: the sorted runs of each span become one. An invocation moves one
// element, to the place that it finds by counting those before it in each run. Only the first `kept` of a run exist.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"

layout(constant_id = 1) const uint TYPE = F32;

layout(push_constant) uniform Arguments {
    Address x, xIndices, y, yIndices;  // runs of one element have no indices yet
    uint width, rows, run, span, kept, yWidth, descending;
} p;

int64_t keyAt(Address row, uint column) {
    Value value = valueOf(readOne(moved(row, column, TYPE), TYPE), TYPE);
    int64_t key = isFloat(TYPE) ? rankOf(value.real) : value.whole;
    return p.descending != 0 ? ~key : key;
}

// Ties go to the earlier run.
uint countBefore(Address row, uint start, int64_t key, bool isEarlier) {
    uint low = 0, high = min(min(p.run, p.kept), p.width - start);
    while (low < high) {
        uint middle = (low + high) / 2;
        int64_t other = keyAt(row, start + middle);
        if (other < key || isEarlier && other == key) low = middle + 1;
        else high = middle;
    }
    return low;
}

void main() {
    uint row = groupIndex() * THREADS + gl_LocalInvocationIndex, column = takeDigit(row, p.width);
    uint place = column % p.run, ownRun = column - place, first = column - column % p.span;
    if (row >= p.rows || place >= p.kept) return;
    int64_t rowStart = int64_t(row) * p.width;
    Address x = moved(p.x, rowStart, TYPE);
    int64_t key = keyAt(x, column);
    for (uint start = first; start < min(first + p.span, p.width) && place < p.kept; start += p.run)
        if (start != ownRun) place += countBefore(x, start, key, start < ownRun);
    if (place >= p.kept) return;

    int64_t target = int64_t(row) * p.yWidth + first + place;
    writeOne(moved(p.y, target, TYPE), TYPE, readOne(moved(x, column, TYPE), TYPE));
    uint index = readOne(moved(p.xIndices, p.run == 1 ? 0 : rowStart + column, I32), I32).x;
    writeOne(moved(p.yIndices, target, I32), I32, uvec2(p.run == 1 ? column : index, 0));
}
