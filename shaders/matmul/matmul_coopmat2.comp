#version 460
// The coopmat2 path: workgroup-scope matrices, filled by tensor loads that decode through a callback.
// The weights are operand A, so the sums are y's tile transposed. x comes from narrow_rows.comp.
#extension GL_NV_cooperative_matrix2 : require
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 128;
layout(constant_id = 2) const uint TILE_N = 128;
layout(constant_id = 3) const uint TILE_K = 64;
layout(constant_id = 4) const uint UNROLLED = 1;  // tiles in one turn of the loop; the host pads x to whole turns
layout(constant_id = 5) const bool RAGGED_K = true;

#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"

#define MatrixW coopmat<float16_t, gl_ScopeWorkgroup, TILE_N, TILE_K, gl_MatrixUseA>
#define MatrixX coopmat<float16_t, gl_ScopeWorkgroup, TILE_K, TILE_M, gl_MatrixUseB>
#define MatrixSums coopmat<Sum, gl_ScopeWorkgroup, TILE_N, TILE_M, gl_MatrixUseAccumulator>

layout(buffer_reference, buffer_reference_align = 16) readonly buffer Halves { float16_t at[]; };
// A weight's fields lie in several planes, so the callbacks go by coordinates and ignore their block pointer.
layout(buffer_reference, buffer_reference_align = 16) readonly buffer UnusedBlock { uvec4 words; };

const uint TURN = TILE_K * UNROLLED;

shared float gains[TILE_N];

#if defined(DENSE) || defined(FLOAT8)

uint turnStart;

void fetchTurn(uint turn) {}
void stageTurn(uint turn) { turnStart = turn * TURN; }

float16_t decodeWeight(const in UnusedBlock unused, const in uint block[2], const in uint inBlock[2]) {
    uint k = turnStart + inBlock[1];
    float gain = gains[block[0]];
#ifdef FLOAT8
    k = (k & ~3u) | k % 2 * 2 | k / 2 % 2;  // the order of widenFloat8
    gain = amplified(weightScale(wRowOf(block[0]), k), gain);
#endif
    return k < K ? float16_t(amplified(loadOne(tileWeightRow(block[0]).start, k, W_TYPE), gain)) : float16_t(0);
}

#else

// The driver calls back for each weight by itself, so all that weights share is done beforehand: their codes are
// brought into shared memory by wide loads, and their scales are worked out.
const uint TURN_CHUNKS = TURN / 32, CHUNK_LOADS = (TILE_N * TURN_CHUNKS + THREADS - 1) / THREADS;
shared uvec4 lowWords[TILE_N * TURN_CHUNKS], highWords[HIGH_BYTES > 0 ? TILE_N * TURN_CHUNKS : 1];
shared Line lines[TILE_N * TURN_CHUNKS * 2];
Chunk nextChunks[CHUNK_LOADS];

uint chunkIndex(uint load) { return min(gl_LocalInvocationIndex + load * THREADS, TILE_N * TURN_CHUNKS - 1); }

void fetchTurn(uint turn) {
    UNROLL for (uint load = 0; load < CHUNK_LOADS; load++) {
        uint chunk = turn * TURN_CHUNKS + chunkIndex(load) % TURN_CHUNKS;
        nextChunks[load] = loadChunk(tileWeightRow(chunkIndex(load) / TURN_CHUNKS), min(chunk, K / 32 - 1));
    }
}

void stageTurn(uint turn) {
    barrier();
    UNROLL for (uint load = 0; load < CHUNK_LOADS; load++) {
        uint at = chunkIndex(load);
        if (gl_LocalInvocationIndex + load * THREADS != at) continue;
        Piece pieces[4];
        UNROLL for (uint i = 0; i < 4; i++) pieces[i] = pieceOf(nextChunks[load], i);
        lowWords[at] = uvec4(pieces[0].low, pieces[1].low, pieces[2].low, pieces[3].low);
        if (HIGH_BYTES > 0) highWords[at] = uvec4(pieces[0].high, pieces[1].high, pieces[2].high, pieces[3].high);
        UNROLL for (uint i = 0; i < 2; i++) lines[2 * at + i] = lineOf(pieces[2 * i], 2 * i, gains[at / TURN_CHUNKS]);
    }
    barrier();
}

float16_t decodeWeight(const in UnusedBlock unused, const in uint block[2], const in uint inBlock[2]) {
    uint k = inBlock[1], at = block[0] * TURN_CHUNKS + k / 32, piece = k / 8 % 4;
    Piece bits = Piece(lowWords[at][piece], HIGH_BYTES > 0 ? highWords[at][piece] : 0, 0, 0);
    Pair two = decodePair(bits, piece, k / 2 % 4, lines[block[0] * TURN_CHUNKS * 2 + k / 16]);
    return k % 2 == 0 ? two.x : two.y;
}

#endif

Sum finishElement(const in uint j, const in uint i, const in Sum sum) {
    if (i < tile.rows && (!RAGGED || tile.column + j < p.n))
        finishTileOne(i, j, finalSum(i, j, float(sum), xShifts[i] + wShifts[j]));
    return sum;
}

MatrixW loadWeights(uint turn, uint inTurn) {
    MatrixW w;
    Halves source = Halves(p.w);
#ifdef DENSE
    if (W_TYPE == F16 && !RAGGED && !RAGGED_K) {
        tensorLayoutNV<2> rows = setTensorLayoutDimensionNV(createTensorLayoutNV(2), TILE_N, K);
        rows = setTensorLayoutStrideNV(rows, W_STRIDE & ~7u, 1);  // the mask tells the driver the alignment
        source = Halves(tileWeightRow(0).start);
        coopMatLoadTensorNV(w, source.at, 0, sliceTensorLayoutNV(rows, 0, TILE_N, turn * TURN + inTurn, TILE_K));
        return w;
    }
#endif
    tensorLayoutNV<2> turns = setTensorLayoutBlockSizeNV(createTensorLayoutNV(2), 1, TURN);
    turns = setTensorLayoutDimensionNV(turns, TILE_N, TURN);
    coopMatLoadTensorNV(w, source.at, 0, sliceTensorLayoutNV(turns, 0, TILE_N, inTurn, TILE_K), decodeWeight);
    return w;
}

void main() {
    if (!findTile()) return;
    for (uint j = gl_LocalInvocationIndex; j < TILE_N; j += THREADS) gains[j] = gainOf(weightExponent(j));
    loadTable();
    loadWeightShifts();
    loadActivationShifts();
    barrier();

    Halves xRows = Halves(rowAddress(p.x, tile.xRow, p.xStride, F16));
    tensorLayoutNV<2> xLayout = setTensorLayoutDimensionNV(createTensorLayoutNV(2), TILE_M, p.xStride);
    xLayout = setTensorLayoutStrideNV(xLayout, p.xStride & ~7u, 1);
    tensorViewNV<2, false, 1, 0> transposed = createTensorViewNV(2, false, 1, 0);
    MatrixSums sums = MatrixSums(0);
    fetchTurn(tile.kFirst / TURN);
    [[dont_unroll]] for (uint turn = tile.kFirst / TURN; turn < ceilDiv(tile.kEnd, TURN); turn++) {
        stageTurn(turn);
        fetchTurn(turn + 1);
        UNROLL for (uint i = 0; i < UNROLLED; i++) {
            uint k = turn * TURN + i * TILE_K;
            MatrixW w = loadWeights(turn, i * TILE_K);
            MatrixX x;
            coopMatLoadTensorNV(x, xRows.at, 0, sliceTensorLayoutNV(xLayout, 0, TILE_M, k, TILE_K), transposed);
            sums = coopMatMulAdd(w, x, sums);
        }
    }
    coopMatPerElementNV(sums, sums, finishElement);
}
