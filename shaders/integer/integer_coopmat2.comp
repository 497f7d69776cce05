#version 460
// The coopmat2 path for int8: workgroup-scope matrices, filled by tensor loads. Two-bit weights decode by callback.
#extension GL_NV_cooperative_matrix2 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "lib/common.glsl"

layout(constant_id = 1) const uint TILE_M = 128;
layout(constant_id = 2) const uint TILE_N = 128;
layout(constant_id = 3) const uint TILE_K = 64;
layout(constant_id = 4) const uint UNROLLED = 1;  // tiles in one turn of the loop; with block scales, a turn is a block

#include "integer/integers.glsl"

#define MatrixX coopmat<int8_t, gl_ScopeWorkgroup, TILE_M, TILE_K, gl_MatrixUseA>
#define MatrixW coopmat<int8_t, gl_ScopeWorkgroup, TILE_K, TILE_N, gl_MatrixUseB>
#define MatrixSums coopmat<int, gl_ScopeWorkgroup, TILE_M, TILE_N, gl_MatrixUseAccumulator>

layout(buffer_reference, buffer_reference_align = 16) readonly buffer Signed { int8_t at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer IntegersOut { int at[]; };

const uint TURN = TILE_K * UNROLLED;

uint turnStart;
MatrixSums sums, totals;

#ifdef TWO_BITS
int8_t decodeWeight(const in Words4 unused, const in uint block[2], const in uint inBlock[2]) {
    uint k = inBlock[1], codes = fetchPiece(tileWeightRow(block[0]), block[1] * 2).low;
    return int8_t(bitsOf(codes, k % 2 * 16 + k / 2 * 2, 2) - wholeZero(block[0]));
}
#define W_BLOCK 16
#define W_START p.w
#define W_PITCH K
#define DECODER , decodeWeight
#else
#define W_BLOCK 1
#define W_START tileWeightRow(0).start
#define W_PITCH W_STRIDE
#define DECODER
#endif

// The mask on the stride tells the driver the alignment.
#define ROWS_LAYOUT(clamp, rows, stride, block) setTensorLayoutStrideNV(setTensorLayoutDimensionNV( \
    setTensorLayoutBlockSizeNV(createTensorLayoutNV(2, clamp), 1, block), rows, K), (stride) & ~15u, 1)

// A clamp mode is part of a layout's type, so this cannot be a function.
#define MULTIPLY_TURN(clamp) \
    UNROLL for (uint i = 0; i < UNROLLED; i++) { \
        MatrixX x; \
        MatrixW w; \
        uint k = turnStart + i * TILE_K; \
        coopMatLoadTensorNV(x, xRows.at, 0, \
            sliceTensorLayoutNV(ROWS_LAYOUT(clamp, tile.rows, p.xStride, 1), 0, TILE_M, k, TILE_K)); \
        coopMatLoadTensorNV(w, wRows.at, 0, \
            sliceTensorLayoutNV(ROWS_LAYOUT(clamp, columns, W_PITCH, W_BLOCK), 0, TILE_N, k, TILE_K), \
            createTensorViewNV(2, false, 1, 0) DECODER); \
        sums = coopMatMulAdd(x, w, sums); \
    }

Total withBlock(const in uint i, const in uint j, const in Total total, const in int sum) {
    return addTotals(total, totalOf(sum, i, j, turnStart));
}

void endTurn() {
    if (!BLOCKED) return;
    coopMatPerElementNV(totals, totals, withBlock, sums);
    sums = MatrixSums(0);
}

Total finishElement(const in uint i, const in uint j, const in Total total) {
    finishTotal(i, j, total);
    return total;
}

int finalBits(const in uint i, const in uint j, const in Total total) {
    return floatBitsToInt(valueOf(i, j, total));
}

void finishTile(uint columns) {
    if (PARTIAL || Y_TYPE != F32 || !Y_ALIGNED) {
        coopMatPerElementNV(sums, sums, finishElement);
        return;
    }
    coopMatPerElementNV(sums, sums, finalBits);
    IntegersOut y = IntegersOut(rowAddress(p.y, tile.yRow, p.yStride, F32) + 4 * tile.column);
    tensorLayoutNV<2, gl_CooperativeMatrixClampModeConstantNV> rows =
        createTensorLayoutNV(2, gl_CooperativeMatrixClampModeConstantNV);
    rows = setTensorLayoutDimensionNV(rows, tile.rows, columns);
    rows = setTensorLayoutStrideNV(rows, max(p.yStride, p.n) & ~3u, 1);
    coopMatStoreTensorNV(sums, y.at, 0, sliceTensorLayoutNV(rows, 0, TILE_M, 0, TILE_N));
}

void main() {
    if (!findTile()) return;
    Signed xRows = Signed(givenRow(0, I8)), wRows = Signed(W_START);
    uint columns = min(TILE_N, p.n - tile.column);
    sums = totals = MatrixSums(0);
    turnStart = tile.kFirst;
    if (tile.rows == TILE_M && columns == TILE_N) {
        [[dont_unroll]] for (; turnStart + TURN <= tile.kEnd; turnStart += TURN) {
            MULTIPLY_TURN(gl_CooperativeMatrixClampModeUndefinedNV)
            endTurn();
        }
    }
    [[dont_unroll]] for (; turnStart < tile.kEnd; turnStart += TURN) {
        MULTIPLY_TURN(gl_CooperativeMatrixClampModeConstantNV)
        endTurn();
    }
    if (BLOCKED) sums = totals;
    finishTile(columns);
}
