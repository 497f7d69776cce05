// The matrices of one subgroup's part of a tile, and their way out through shared memory, where no lane order matters.
// SLICES subgroups share a part, each with some of k. A kernel defines TILE_PIECES, the size of its own tiles, before
// it includes this file, and `finishSums` after.

const uint COUNT_M = PART_M / SHAPE_M, COUNT_N = PART_N / SHAPE_N, PARTS = TILE_M / PART_M * (TILE_N / PART_N);
const uint STRIP_PITCH = PART_N / 4 + 2, STRIP_PIECES = SHAPE_M * STRIP_PITCH;  // a strip is one row of matrices

shared uvec4 tiles[TILE_PIECES > PARTS * SLICES * STRIP_PIECES ? TILE_PIECES : PARTS * SLICES * STRIP_PIECES];

MatrixSums sums[COUNT_M * COUNT_N];  // up to 4 by 4
uint partM, partN, slice;

void startPart() {
    partM = gl_SubgroupID % PARTS / (TILE_N / PART_N) * PART_M;
    partN = gl_SubgroupID % (TILE_N / PART_N) * PART_N;
    slice = SLICES > 1 ? gl_SubgroupID / PARTS : 0;
    UNROLL for (uint i = 0; i < COUNT_M * COUNT_N; i++) sums[i] = MatrixSums(0);
}

// The line of a tile that one of this invocation's loads is from, and its place among the line's `width` loads.
// With a spare piece after each line, eight neighbouring invocations write to different banks.
uvec2 placeOf(uint load, uint width) {
    uint index = gl_LocalInvocationIndex, line = index / width;
    if (width == 4) line = (line & ~7u) | line % 8 / 2 | line % 2 * 4;
    return uvec2(load * (THREADS / width) + line, index % width);
}

void finishSums(uint i, uint j, vec4 four);

void syncSlices() {
    if (SLICES > 1) barrier();
    else subgroupBarrier();
}

void shareStrip(uint i) {
    UNROLL for (uint j = 0; j < COUNT_N; j++)
        coopMatStore(sums[i * COUNT_N + j], tiles, gl_SubgroupID * STRIP_PIECES + j * SHAPE_N / 4, STRIP_PITCH, BY_ROWS);
}

#ifdef FINISHES_DOWN
void finishDown(uint i, uint j, vec4 four);

// Here a strip is part of a column of matrices, as tall as fits, so that a subgroup writes long runs of pixels.
const uint DOWN_COUNT = COUNT_N >= COUNT_M ? COUNT_M : 2 * COUNT_N >= COUNT_M ? COUNT_M / 2 : 1;  // COUNT_M is 1, 2 or 4
const uint DOWN_FOURS = DOWN_COUNT * SHAPE_M / 4, DOWN_STRIPS = COUNT_M / DOWN_COUNT;

void shareStripDown(uint j, uint strip) {
    UNROLL for (uint i = 0; i < DOWN_COUNT; i++) {
        uint at = gl_SubgroupID * STRIP_PIECES + i * SHAPE_M / 4;
        coopMatStore(sums[(strip * DOWN_COUNT + i) * COUNT_N + j], tiles, at, DOWN_FOURS + 1, BY_COLUMNS);
    }
}

// As `finishPart`, with four rows of one column at a time.
void finishPartDown() {
    [[dont_unroll]] for (uint turn = 0; turn < COUNT_N * DOWN_STRIPS; turn++) {
        EACH_OF_16(each, COUNT_N * DOWN_STRIPS, if (turn == each) shareStripDown(each % COUNT_N, each / COUNT_N))
        syncSlices();
        uint first = slice * gl_SubgroupSize + gl_SubgroupInvocationID;
        for (uint four = first; four < SHAPE_N * DOWN_FOURS; four += SLICES * gl_SubgroupSize) {
            uint column = four / DOWN_FOURS, at = gl_SubgroupID % PARTS * STRIP_PIECES + four + column;
            vec4 total = vec4(0);
            UNROLL for (uint s = 0; s < SLICES; s++) total += uintBitsToFloat(tiles[at + s * PARTS * STRIP_PIECES]);
            uint row = partM + 4 * (turn / COUNT_N * DOWN_FOURS + four % DOWN_FOURS);
            if (row < tile.rows) finishDown(row, partN + turn % COUNT_N * SHAPE_N + column, total);
        }
        syncSlices();
    }
}
#endif

// Needs a barrier after the last use of the tiles.
void finishPart() {
    [[dont_unroll]] for (uint i = 0; i < COUNT_M; i++) {
        EACH_OF_4(strip, COUNT_M, if (i == strip) shareStrip(strip))
        syncSlices();
        uint first = slice * gl_SubgroupSize + gl_SubgroupInvocationID;
        for (uint four = first; four < SHAPE_M * PART_N / 4; four += SLICES * gl_SubgroupSize) {
            uint row = four / (PART_N / 4), column = four % (PART_N / 4);
#ifdef PATCHES
            if (Y_ACROSS) {  // so that neighbours write neighbouring pixels
                row = four % SHAPE_M;
                column = four / SHAPE_M;
            }
#endif
            uint at = gl_SubgroupID % PARTS * STRIP_PIECES + row * STRIP_PITCH + column;
            vec4 total = uintBitsToFloat(tiles[at]);
            UNROLL for (uint s = 1; s < SLICES; s++) total += uintBitsToFloat(tiles[at + s * PARTS * STRIP_PIECES]);
            if (partM + i * SHAPE_M + row < tile.rows) finishSums(partM + i * SHAPE_M + row, partN + 4 * column, total);
        }
        syncSlices();
    }
}
