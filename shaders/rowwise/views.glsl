// Rows of strided arrays, read and written a piece at a time: by 16-byte accesses where ALIGNED, else one by one.
// The kernel's push constants `p` give a, b and y, their strides in elements, and `counts`: the width of a row, and
// three outer axes.

layout(constant_id = 10) const uint A_TYPE = F32;
layout(constant_id = 11) const uint B_TYPE = F32;
layout(constant_id = 12) const uint Y_TYPE = F32;
layout(constant_id = 13) const bool A_ALIGNED = false;
layout(constant_id = 14) const bool B_ALIGNED = false;
layout(constant_id = 15) const bool Y_ALIGNED = false;
// Leaving out the code for a last, partial piece makes a small call start sooner.
layout(constant_id = 16) const bool WHOLE_PIECES = false;

struct View { Address start; int step; uint type; bool aligned; };
View a, b, y;

uint rowPieces() { return p.counts.x / 8 + uint(p.counts.x % 8 != 0); }

Address elementAddress(View view, uint i) { return view.start + Address(int64_t(i) * view.step * sizeOf(view.type)); }

View rowView(Address array, ivec4 strides, uvec3 at, uint type, bool aligned) {
    i64vec3 offsets = i64vec3(at) * strides.yzw;
    return View(array + Address((offsets.x + offsets.y + offsets.z) * sizeOf(type)), strides.x, type, aligned);
}

// False past the last row, whose views it then gives.
bool findRow(uint row) {
    uint rest = row, inner = takeDigit(rest, p.counts.y), middle = takeDigit(rest, p.counts.z);
    uvec3 at = uvec3(inner, middle, min(rest, p.counts.w - 1));
    a = rowView(p.a, p.aStrides, at, A_TYPE, A_ALIGNED);
    b = rowView(p.b, p.bStrides, at, B_TYPE, B_ALIGNED);
    y = rowView(p.y, p.yStrides, at, Y_TYPE, Y_ALIGNED);
    return rest < p.counts.w;
}

bool isInRow(uint piece, uint i) { return piece < rowPieces() && piece * 8 + i < p.counts.x; }

// Zeros past the end of the row.
Eight readPiece(View view, uint piece) {
    if (view.aligned && piece < p.counts.x / 8) return loadEight(rowAddress(view.start, piece, 8, view.type), 0, view.type);
    Eight values = Eight(0);
    if (view.aligned && WHOLE_PIECES) return values;
    UNROLL for (uint i = 0; i < 8; i++)
        if (isInRow(piece, i)) values[i / 4][i % 4] = loadOne(elementAddress(view, piece * 8 + i), 0, view.type);
    return values;
}

void writePiece(View view, uint piece, Eight values) {
    if (view.aligned && piece < p.counts.x / 8) {
        storeEight(rowAddress(view.start, piece, 8, view.type), 0, view.type, values);
        return;
    }
    if (view.aligned && WHOLE_PIECES) return;
    UNROLL for (uint i = 0; i < 8; i++)
        if (isInRow(piece, i)) storeOne(elementAddress(view, piece * 8 + i), 0, view.type, values[i / 4][i % 4]);
}
