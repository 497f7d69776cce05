#version 460
// The coopmat2 path: workgroup-scope matrices, filled by tensor loads that decode through a callback.
// The weights are operand A, so the sums are y's tile transposed. x comes from narrow_rows.comp.
#extension GL_NV_cooperative_matrix2 : require
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 128;
layout(constant_id = 2) const uint TILE_N = 128;
layout(constant_id = 3) const uint TILE_K = 64;
layout(constant_id = 4) const uint UNROLLED = 1;  // tiles in one turn of the loop; the host pads x to whole turns
layout(constant_id = 5) const bool RAGGED_K = true;

#include "lib/matmul.glsl"
#include "lib/scaled_tile.glsl"

#define MatrixW coopmat<float16_t, gl_ScopeWorkgroup, TILE_N, TILE_K, gl_MatrixUseA>
#define MatrixX coopmat<float16_t, gl_ScopeWorkgroup, TILE_K, TILE_M, gl_MatrixUseB>
#define MatrixSums coopmat<Sum, gl_ScopeWorkgroup, TILE_N, TILE_M, gl_MatrixUseAccumulator>

layout(buffer_reference, buffer_reference_align = 16) readonly buffer Halves { float16_t at[]; };
// A weight's fields lie in several planes, so the callback goes by coordinates and ignores its block pointer.
layout(buffer_reference, buffer_reference_align = 16) readonly buffer UnusedBlock { uvec4 words; };

shared float gains[TILE_N];

// The driver calls this for eight neighbours at a time, and merges the work that they share.
float16_t decodeWeight(const in UnusedBlock unused, const in uint block[2], const in uint inBlock[2]) {
    Row row = tileWeightRow(block[0]);
#ifdef DENSE
    uvec4 words = decodePiece(fetchPiece(row, block[1] * 4 + inBlock[1] / 8), 0, gains[block[0]]);
    return unpackFloat2x16(words[inBlock[1] / 2 % 4])[inBlock[1] % 2];
#else
    uint piece = inBlock[1] / 8, chunk = RAGGED_K ? min(block[1], K / 32 - 1) : block[1];
    return decodePair(loadPiece(row, chunk, piece), piece, inBlock[1] / 2 % 4, gains[block[0]])[inBlock[1] % 2];
#endif
}

Sum finishElement(const in uint j, const in uint i, const in Sum sum) {
    if (i < tile.rows && (!RAGGED || tile.column + j < p.n))
        finishOne(tile.yRow + i, tile.column + j, unscale(float(sum), xShifts[i] + wShifts[j]));
    return sum;
}

MatrixW loadWeights(uint k) {
    MatrixW w;
    Halves source = Halves(p.w);
#ifdef DENSE
    if (W_TYPE == F16 && !RAGGED && !RAGGED_K) {
        tensorLayoutNV<2> rows = setTensorLayoutDimensionNV(createTensorLayoutNV(2), TILE_N, K);
        rows = setTensorLayoutStrideNV(rows, p.wStride & ~7u, 1);  // the mask tells the driver the alignment
        source = Halves(tileWeightRow(0).start);
        coopMatLoadTensorNV(w, source.at, 0, sliceTensorLayoutNV(rows, 0, TILE_N, k, TILE_K));
        return w;
    }
#endif
    tensorLayoutNV<2> chunks = setTensorLayoutBlockSizeNV(createTensorLayoutNV(2), 1, 32);
    chunks = setTensorLayoutDimensionNV(chunks, TILE_N, p.xStride);
    coopMatLoadTensorNV(w, source.at, 0, sliceTensorLayoutNV(chunks, 0, TILE_N, k, TILE_K), decodeWeight);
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
    const uint TURN = TILE_K * UNROLLED;
    [[dont_unroll]] for (uint turn = tile.kFirst / TURN; turn < ceilDiv(tile.kEnd, TURN); turn++) {
        UNROLL for (uint i = 0; i < UNROLLED; i++) {
            uint k = turn * TURN + i * TILE_K;
            MatrixW w = loadWeights(k);
            MatrixX x;
            coopMatLoadTensorNV(x, xRows.at, 0, sliceTensorLayoutNV(xLayout, 0, TILE_M, k, TILE_K), transposed);
            sums = coopMatMulAdd(w, x, sums);
        }
    }
    coopMatPerElementNV(sums, sums, finishElement);
}
