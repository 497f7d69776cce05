// Int8 tiles of x and w in shared memory. The next ones are fetched into registers while these are multiplied.

layout(constant_id = 3) const uint TILE_K = 64;  // with block scales, a block at most

const uint ROW_LOADS = TILE_K / 16;
const uint PITCH = TILE_K / 8 + 2;  // spare bytes keep rows in different banks
const uint X_LOADS = (TILE_M * ROW_LOADS + THREADS - 1) / THREADS;
const uint W_LOADS = (TILE_N * ROW_LOADS + THREADS - 1) / THREADS;

shared uvec2 xTile[TILE_M * PITCH], wTile[TILE_N * PITCH];

uvec4 nextX[X_LOADS], nextW[W_LOADS];

uint loadRow(uint load) { return (gl_LocalInvocationIndex + load * THREADS) / ROW_LOADS; }
uint mySixteen() { return gl_LocalInvocationIndex % ROW_LOADS; }

void fetchTiles(uint k) {
    UNROLL for (uint load = 0; load < X_LOADS; load++) nextX[load] = fetchX(loadRow(load), k / 16 + mySixteen());
    UNROLL for (uint load = 0; load < W_LOADS; load++) {
        uint j = min(loadRow(load), TILE_N - 1);
        nextW[load] = fetchW(j, k / 16 + mySixteen(), wholeZero(j));
    }
}

#define STAGE(target, rows, next, loads) \
    UNROLL for (uint load = 0; load < loads; load++) { \
        if (loadRow(load) >= rows) continue; \
        target[loadRow(load) * PITCH + 2 * mySixteen()] = next[load].xy; \
        target[loadRow(load) * PITCH + 2 * mySixteen() + 1] = next[load].zw; \
    }

// Makes the tiles from `k` readable, and starts on those after them.
void advanceTiles(uint k) {
    barrier();
    STAGE(xTile, TILE_M, nextX, X_LOADS)
    STAGE(wTile, TILE_N, nextW, W_LOADS)
    barrier();
    fetchTiles(k + TILE_K < tile.kEnd ? k + TILE_K : k);
}

// Integer sums run on to here, and then become totals.
uint stretchEnd(uint k) { return BLOCKED ? min(k + SCALE_BLOCK, tile.kEnd) : tile.kEnd; }
