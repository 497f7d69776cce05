// x for a convolution. A row is the patch under one position of the window: its taps in turn, each with all channels.
// No patch is stored. The image has its channels last, in whole pieces, so a piece of a patch is a piece of a pixel.
// Vectors list the innermost axis first.

layout(constant_id = 60) const uint RANK = 2;
// A small window with no dilation gives its first two sizes here, which saves two divisions at each step.
layout(constant_id = 61) const uint FIXED_TAPS_X = 0;
layout(constant_id = 62) const uint FIXED_TAPS_Y = 0;
layout(constant_id = 63) const uint IMAGE_TYPE = F16;
layout(constant_id = 64) const bool SCALES_PATCHES = false;  // into float16's range, by the exponents of their pixels

shared ivec4 corners[TILE_M];  // where each patch starts, and the number of that pixel
shared uint patchExponents[TILE_M];

uvec3 imageSize, taps, dilation;
uint pixelPieces;

uint pixelsTo(uvec3 place) {
    return place.x + (RANK > 1 ? imageSize.x * (place.y + (RANK > 2 ? imageSize.y * place.z : 0)) : 0);
}

// From a patch's corner to one of its taps, in the corner's form.
uvec4 stepTo(uint tap) {
    uvec3 step = uvec3(0);
    step.x = RANK > 1 ? takeDigit(tap, taps.x) : tap;
    if (RANK > 1) step.y = RANK > 2 ? takeDigit(tap, taps.y) : tap;
    if (RANK > 2) step.z = tap;
    step *= dilation;
    return uvec4(step, pixelsTo(step));
}

// A place before the image has wrapped round to a large number.
bool isInImage(uvec4 place) {
    return place.x < imageSize.x && (RANK < 2 || place.y < imageSize.y) && (RANK < 3 || place.z < imageSize.z);
}

uint exponentOfPatch(uvec4 corner) {
    uint exponent = 0;
    for (uint tap = tile.kFirst / 8 / pixelPieces; tap * pixelPieces * 8 < tile.kEnd; tap++) {
        uvec4 place = corner + stepTo(tap);
        bool isInside = isInImage(place);
        uint own = uint(Bytes(p.xExponents).at[isInside ? place.w : 0]);
        exponent = max(exponent, isInside ? own : 0);
    }
    return exponent;
}

// The whole workgroup must call it, before any fetch. Rows past the last repeat it.
void findPatches() {
    Table table = Table(p.table);
    imageSize = table.imageSize.xyz;
    pixelPieces = table.imageSize.w;
    taps = FIXED_TAPS_X > 0 ? uvec3(FIXED_TAPS_X, FIXED_TAPS_Y, 0) : table.taps.xyz;
    dilation = FIXED_TAPS_X > 0 ? uvec3(1) : table.dilation.xyz;
    for (uint i = gl_LocalInvocationIndex; i < TILE_M; i += THREADS) {
        uint image = tile.row + min(i, tile.rows - 1);
        uvec3 place = uvec3(0);
        UNROLL for (uint axis = 0; axis < RANK; axis++) place[axis] = takeDigit(image, table.counts[axis]);
        place = place * table.stride.xyz - table.padding.xyz;
        uint first = tile.xRow - tile.row + image * imageSize.x * imageSize.y * imageSize.z;
        uvec4 corner = uvec4(place, first + pixelsTo(place));
        corners[i] = ivec4(corner);
        if (SCALES_PATCHES) patchExponents[i] = exponentOfPatch(corner);
    }
    barrier();
}

// In the padding, and past the end of k, there are zeros.
DensePiece fetchPatch(uint i, uint piece) {
    uint tap = piece, inPixel = takeDigit(tap, pixelPieces);
    uvec4 place = uvec4(corners[min(i, TILE_M - 1)]) + stepTo(tap);
    Address pixel = rowAddress(p.x, place.w, p.xStride, IMAGE_TYPE);
    return isInImage(place) && piece * 8 < K ? fetchDense(pixel, inPixel, IMAGE_TYPE) : ZERO_PIECE;
}

// As float16, for an image of 16-bit floats.
uvec4 narrowedPatch(uint i, uvec4 bits) {
    if (!SCALES_PATCHES) return bits;
    float gain = gainOf(patchExponents[min(i, TILE_M - 1)]);
    return packEight(amplified(widenEight(DensePiece(bits, bits), IMAGE_TYPE), gain));
}
