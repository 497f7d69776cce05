#version 460
// FlashAttention's backward pass, for operands of the matrices' own type. A subgroup owns some queries or some keys,
// and goes through the rows of the other kind. Each kind has dispatches of its own, so nothing is added atomically.
// The first dispatch finds each query's softmax again: the forward pass's log-sum-exp is too coarse for large logits.
#include "lib/common.glsl"
#include "lib/matrix_arrays.glsl"
#include "lib/subgroup_matrices.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "attention/softmax.glsl"

const uint SOFTMAXES = 0, QUERIES = 1, KEYS = 2, VALUES = 3, OUTPUTS = 4;  // as in _plan/attention/backward.py

layout(constant_id = 1) const uint RESULT = SOFTMAXES;
layout(constant_id = 2) const uint D = 64;  // both up to 256
layout(constant_id = 3) const uint DV = 64;
layout(constant_id = 5) const uint LANES = 32;
layout(constant_id = 6) const uint SHAPE_M = 16;
layout(constant_id = 7) const uint SHAPE_N = 16;
layout(constant_id = 8) const uint SHAPE_K = 16;
layout(constant_id = 9) const uint MASK_TYPE = ABSENT;  // U8 is a boolean mask
// For Intel's few registers, or a wide head. No tile waits in them, and the own rows stay in shared memory.
layout(constant_id = 10) const bool SPARES_REGISTERS = false;
layout(constant_id = 11) const uint PARTS = 1;  // workgroups that each take up to 128 of a gradient's columns
// The keys' dispatch may give the values' gradient too, and the queries' that of the logits, in float32.
layout(constant_id = 12) const bool HAS_SECOND = false;
layout(constant_id = 13) const bool DROPS = false;  // only the weights that `kept` names count, times `keptGain`
layout(constant_id = 14) const bool IS_FORWARD = false;  // with dropout, whose y this kernel gives too
layout(constant_id = 15) const bool KEEPS_SOURCES = true;  // the addresses of a tile, if registers are to spare
layout(constant_id = 16) const bool HAS_SOFTCAP = false;
layout(constant_id = 17) const bool HAS_SINKS = false;
const bool WITH_VALUES = HAS_SECOND && RESULT == KEYS;

// Strides are along batch, head, row and, for the mask, key.
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Table {
    uvec4 qStrides, kStrides, vStrides, dyStrides, yStrides, resultStrides, maskStrides, secondStrides;
    float softcap, keptGain;
};

layout(push_constant) uniform Arguments {
    Address q, k, v, dy, y, mask, sinks, kept, softmaxes, result, second, table;
    uint batches, heads, group, queries, keys;
    int before, after;  // own row i meets the others from i - before to i + after
    float scale;
} p;

#ifdef BFLOAT
const uint TYPE = BF16;
#else
const uint TYPE = F16;
#endif
const bool OWNS_KEYS = RESULT == KEYS || RESULT == VALUES, NEEDS_VALUES = RESULT == QUERIES || RESULT == KEYS;
// A subgroup works on a block of SHAPE_M rows by BLOCK columns at a time. A lane takes TURNS of its pieces.
const uint BLOCK = 16, BLOCK_PIECES = 2 * SHAPE_M, TURNS = (BLOCK_PIECES + LANES - 1) / LANES;
const uint BLOCK_SUMS = BLOCK / SHAPE_N, BLOCK_DEPTHS = BLOCK / SHAPE_K;
const uint D_BLOCKS = (D + BLOCK - 1) / BLOCK, DV_BLOCKS = (DV + BLOCK - 1) / BLOCK;
const bool WEIGHS = RESULT == VALUES || RESULT == OUTPUTS;  // the second part of each line, by the softmax's weights
const uint WIDTH = WEIGHS ? DV : D, WIDTH_BLOCKS = WEIGHS ? DV_BLOCKS : D_BLOCKS;
const uint RESULT_BLOCKS = (WIDTH_BLOCKS + PARTS - 1) / PARTS;
const uint DV_SUMS = WITH_VALUES ? DV_BLOCKS * BLOCK_SUMS : 1;
// Each of the tile's BLOCK lines has a row of q or k, then one of dy or v, and then a query's softmax.
const uint VALUES_AT = 2 * D_BLOCKS, LINE_PIECES = VALUES_AT + (RESULT == SOFTMAXES ? 0 : 2 * DV_BLOCKS);
const uint PITCH = LINE_PIECES + 1, LOADS = (BLOCK * PITCH + THREADS - 1) / THREADS;
const uint SUMS_PITCH = 2 * BLOCK / 4 + 1, OWN_ROWS = THREADS / LANES * SHAPE_M;

shared uvec4 tile[BLOCK * PITCH];
shared uvec4 blocks[OWN_ROWS * SUMS_PITCH];  // each row has two blocks' sums, or one block's elements
shared uvec4 ownLines[SPARES_REGISTERS ? OWN_ROWS * PITCH : 1];  // laid out as the tile's

uint batch, ownHead, firstOwn, firstBlock, ownCount, otherCount;
MatrixX ownForScores[D_BLOCKS * BLOCK_DEPTHS], ownForValues[DV_BLOCKS * BLOCK_DEPTHS];
MatrixSums gradient[RESULT_BLOCKS * BLOCK_SUMS], valueGradient[DV_SUMS];
uvec4 nextTile[LOADS];
vec4 ownSoftmaxes[TURNS];  // the peak logit, 1 over the sum of exponentials, and dy . y
float softcap = 1, keptGain = 1;
uvec2 peakExponents = uvec2(0);  // of each gradient's factors so far, which float16 matrices need scaled

#include "attention/backward_blocks.glsl"

float maskedLogit(float logit, uint own, uint other, uint head) {
    int ahead = int(other - own);
    if (own >= ownCount || other >= otherCount || ahead < -p.before || ahead > p.after) return MINUS_INFINITY;
    if (MASK_TYPE == ABSENT) return logit;
    uvec4 strides = Table(p.table).maskStrides;
    Address row = rowOf(p.mask, strides, head, OWNS_KEYS ? other : own, MASK_TYPE);
    float mask = loadOne(row, (OWNS_KEYS ? own : other) * strides.w, MASK_TYPE);
    precise float masked = logit + mask;
    if (MASK_TYPE == U8) return mask != 0 ? logit : MINUS_INFINITY;
    return isMinusInfinity(mask) ? mask : masked;  // the logit may be NaN
}

// While it is being found, a softmax has the sum itself.
void addToSoftmax(inout vec4 softmax, Eight logits) {
    vec4 peaks = max(logits[0], logits[1]);
    float peak = max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), softmax.x);
    softmax.y = softmax.y * exp(softmax.x - peak) + dot(exp(logits[0] - peak) + exp(logits[1] - peak), vec4(1));
    softmax.x = peak;
}

// Whether every own row of the subgroup sees all of a block, as most do.
bool isAllSeen(uint firstOther) {
    int ahead = int(firstOther - firstOwn);
    bool exists = firstOwn + SHAPE_M <= ownCount && firstOther + BLOCK <= otherCount;
    return MASK_TYPE == ABSENT && exists && ahead - int(SHAPE_M) >= -p.before && ahead + int(BLOCK) <= p.after;
}

float dropoutGain(uint own, uint other, uint head) {
    uint query = min(OWNS_KEYS ? other : own, p.queries - 1), key = min(OWNS_KEYS ? own : other, p.keys - 1);
    Address plane = p.kept + uint64_t(batch * p.heads + head) * p.queries * p.keys;
    return uint(Bytes(rowAddress(plane, query, p.keys, U8)).at[key]) != 0 ? keptGain : 0;
}

void storeLogitGradients(uint query, uint firstKey, Eight gradients) {
    if (query >= p.queries) return;
    Address row = rowOf(p.second, Table(p.table).secondStrides, ownHead, query, F32);
    if (p.keys % 8 == 0 && firstKey < p.keys) storeEight(row, firstKey / 8, F32, gradients);
    UNROLL for (uint i = 0; i < 8; i++)
        if (p.keys % 8 != 0 && firstKey + i < p.keys) storeOne(row, firstKey + i, F32, gradients[i / 4][i % 4]);
}

// What multiplies the other rows: the weights for dv, and otherwise the gradients of the logits.
Eight factorsOf(uint turn, uint firstOther, uint head, out Eight weights) {
    uvec2 place = placeInBlock(turn);
    Eight scores = sumsAt(place, 0), gradients = NEEDS_VALUES ? sumsAt(place, 1) : Eight(0), factors;
    precise Eight logits = scores * p.scale;  // the same bits in every dispatch
    UNROLL for (uint i = 0; HAS_SOFTCAP && i < 8; i++) logits[i / 4][i % 4] = capped(logits[i / 4][i % 4], softcap);
    Eight tangents = logits / softcap;
    [[dont_flatten]] if (SPARES_REGISTERS || !isAllSeen(firstOther)) {
        UNROLL for (uint i = 0; i < 8; i++)
            logits[i / 4][i % 4] = maskedLogit(logits[i / 4][i % 4], firstOwn + place.x, firstOther + 8 * place.y + i, head);
    }
    UNROLL for (uint i = 0; i < 8; i++) {
        vec4 softmax = OWNS_KEYS ? uintBitsToFloat(tile[(8 * place.y + i) * PITCH + LINE_PIECES]) : ownSoftmaxes[turn];
        precise float belowPeak = logits[i / 4][i % 4] - softmax.x;
        float weight = exp(min(belowPeak, 0)) * softmax.y;
        float gain = DROPS && RESULT != SOFTMAXES ? dropoutGain(firstOwn + place.x, firstOther + 8 * place.y + i, head) : 1;
        float factor = weight * (NEEDS_VALUES ? gradients[i / 4][i % 4] * gain - softmax.z : gain);
        if (HAS_SOFTCAP && NEEDS_VALUES) factor *= 1 - tangents[i / 4][i % 4] * tangents[i / 4][i % 4];
        // A hidden key gets nothing, even if its value or the query's softmax is NaN.
        bool isHidden = isMinusInfinity(logits[i / 4][i % 4]);
        weights[i / 4][i % 4] = isHidden ? 0 : weight * gain;
        factors[i / 4][i % 4] = isHidden ? 0 : factor;
    }
    if (HAS_SECOND && RESULT == QUERIES && isOwnTurn(turn)) storeLogitGradients(firstOwn + place.x, firstOther + 8 * place.y, factors);
    return RESULT == SOFTMAXES ? logits : factors;
}

// A piece that is not finite spoils its own row, and must not shrink the others.
// With `subgroupMax`, NVIDIA's driver leaves some lanes out (docs/devices.md).
uint largerExponent(uint exponent, Eight factors[TURNS]) {
    UNROLL for (uint turn = 0; turn < TURNS; turn++) exponent = max(exponent, exponentOf(peakOf(factors[turn])) % 255);
    UNROLL for (uint reach = 1; reach < LANES; reach *= 2) exponent = max(exponent, subgroupShuffleXor(exponent, reach));
    return exponent;
}

// Adds the factors times the tile's lines, from their piece `first` on, to `count` matrices of sums.
#define ADD_PRODUCTS(sums, count, peakExponent, factors, first) { \
    uint exponent = TYPE == BF16 ? peakExponent : largerExponent(peakExponent, factors); \
    [[dont_flatten]] if (exponent > peakExponent) { \
        float shrinking = powerOfTwo(shiftOf(peakExponent) - shiftOf(exponent)); \
        UNROLL for (uint j = 0; j < count; j++) sums[j] = sums[j] * shrinking; \
        peakExponent = exponent; \
    } \
    float gain = TYPE == BF16 ? 1 : gainOf(exponent); \
    UNROLL for (uint turn = 0; turn < TURNS; turn++) sharePiece(turn, narrowed(factors[turn] * gain)); \
    subgroupBarrier(); \
    UNROLL for (uint depth = 0; depth < BLOCK_DEPTHS; depth++) { \
        MatrixX shares = sharedMatrix(depth); \
        UNROLL for (uint j = 0; j < count; j++) { \
            MatrixW others; \
            coopMatLoad(others, tile, depth * SHAPE_K * PITCH + (first) + j * SHAPE_N / 8, PITCH, BY_ROWS); \
            sums[j] = coopMatMulAdd(shares, others, sums[j]); \
        } \
    } \
    subgroupBarrier(); \
}

void addBlock(uint firstOther, uint head) {
    SHARE_PRODUCTS(ownForScores, D_BLOCKS, 0, 0)
    if (NEEDS_VALUES) SHARE_PRODUCTS(ownForValues, DV_BLOCKS, VALUES_AT, 1)
    subgroupBarrier();
    Eight factors[TURNS], weights[TURNS];
    EACH_OF_4(turn, TURNS, factors[turn] = factorsOf(turn, firstOther, head, weights[turn]))
    subgroupBarrier();
    if (RESULT == SOFTMAXES) {
        UNROLL for (uint turn = 0; turn < TURNS; turn++) addToSoftmax(ownSoftmaxes[turn], factors[turn]);
        return;
    }
    uint first = (WEIGHS ? VALUES_AT : 0) + 2 * firstBlock;
    ADD_PRODUCTS(gradient, RESULT_BLOCKS * BLOCK_SUMS, peakExponents.x, factors, first)
    if (WITH_VALUES) ADD_PRODUCTS(valueGradient, DV_SUMS, peakExponents.y, weights, VALUES_AT)
}

// Neighbouring lanes have the two halves of a row.
void finishSoftmax(uint turn) {
    uvec2 place = placeInBlock(turn);
    uint query = firstOwn + place.x;
    vec4 softmax = ownSoftmaxes[turn];
    Address dy = rowOf(p.dy, Table(p.table).dyStrides, ownHead, query, TYPE);
    Address y = rowOf(p.y, Table(p.table).yStrides, ownHead, query, TYPE);
    for (uint piece = place.y; !IS_FORWARD && piece < DV / 8 && query < p.queries; piece += 2) {
        Eight a = loadEight(dy, piece, TYPE), b = loadEight(y, piece, TYPE);
        softmax.z = addProducts(a[1], b[1], addProducts(a[0], b[0], softmax.z));
    }
    vec4 twin = subgroupShuffleXor(softmax, 1);
    float sink = HAS_SINKS ? loadOne(p.sinks, ownHead, F32) : LOWEST, peak = max(max(softmax.x, twin.x), sink);
    float sum = softmax.y * exp(softmax.x - peak) + twin.y * exp(twin.x - peak) + (HAS_SINKS ? exp(sink - peak) : 0);
    softmax = vec4(peak, sum == 0 ? 0 : 1 / sum, softmax.z + twin.z, 0);
    if (isOwnTurn(turn) && place.y == 0 && query < p.queries)
        Words4Out(softmaxOf(ownHead, query)).at[0] = floatBitsToUint(softmax);
}

void shareGradient(uint block) {
    UNROLL for (uint j = 0; j < BLOCK_SUMS; j++) shareSums(gradient[block * BLOCK_SUMS + j], j);
}

void shareValueGradient(uint block) {
    UNROLL for (uint j = 0; j < BLOCK_SUMS; j++) shareSums(valueGradient[(block * BLOCK_SUMS + j) % DV_SUMS], j);
}

// `isSecond` is for the values' gradient beside the keys'.
void finishGradient(uint block, bool isSecond) {
    if (isSecond) {
        EACH_OF_8(each, DV_BLOCKS, if (each == block) shareValueGradient(each))
    } else {
        EACH_OF_8(each, RESULT_BLOCKS, if (each == block) shareGradient(each))
    }
    subgroupBarrier();
    float loss = TYPE == BF16 ? 1 : powerOfTwo(shiftOf(peakExponents[int(isSecond)]));
    uvec4 strides = isSecond ? Table(p.table).secondStrides : Table(p.table).resultStrides;
    for (uint turn = 0; turn < TURNS; turn++) {
        uvec2 place = placeInBlock(turn);
        Address row = rowOf(isSecond ? p.second : p.result, strides, ownHead, firstOwn + place.x, TYPE);
        uint piece = 2 * (firstBlock + block) + place.y;
        if (isOwnTurn(turn) && firstOwn + place.x < ownCount && piece < (isSecond ? DV : WIDTH) / 8)
            storeEight(row, piece, TYPE, sumsAt(place, 0) * (WEIGHS || isSecond ? loss : loss * p.scale));
    }
    subgroupBarrier();
}

void main() {
    ownCount = OWNS_KEYS ? p.keys : p.queries;
    otherCount = OWNS_KEYS ? p.queries : p.keys;
    uint index = groupIndex(), tiles = ceilDiv(ownCount, OWN_ROWS);
    // A short last part starts early, and stores only what is its own.
    uint firstStored = PARTS > 1 ? takeDigit(index, PARTS) * RESULT_BLOCKS : 0;
    firstBlock = PARTS > 1 ? min(firstStored, WIDTH_BLOCKS - RESULT_BLOCKS) : 0;
    ownHead = takeDigit(index, OWNS_KEYS ? p.heads / p.group : p.heads);
    batch = takeDigit(index, p.batches);
    // Under a causal mask the first keys and the last queries have the most work, so they start first.
    // A spare workgroup gets rows past the end, since an early exit would leave values unset.
    uint first = (index >= tiles ? tiles : OWNS_KEYS ? index : tiles - 1 - index) * OWN_ROWS;
    firstOwn = first + gl_SubgroupID * SHAPE_M;

    ivec2 reach = ivec2(max(int(first) - p.before, 0), min(int(first + OWN_ROWS) + p.after, int(otherCount)));
    uint firstOther = uint(reach.x), head = OWNS_KEYS ? ownHead * p.group : ownHead;
    uint endHead = reach.x >= reach.y || index >= tiles ? head : head + (OWNS_KEYS ? p.group : 1);
    if (HAS_SOFTCAP) softcap = Table(p.table).softcap;
    if (DROPS) keptGain = Table(p.table).keptGain;
    if (KEEPS_SOURCES) findSources();
    if (!SPARES_REGISTERS) fetchTile(head, firstOther);
    loadOwnRows();
    UNROLL for (uint j = 0; j < RESULT_BLOCKS * BLOCK_SUMS; j++) gradient[j] = MatrixSums(0);
    UNROLL for (uint j = 0; j < DV_SUMS; j++) valueGradient[j] = MatrixSums(0);
    [[dont_unroll]] while (head < endHead) {
        bool isLast = firstOther + BLOCK >= reach.y;
        uint nextHead = head + uint(isLast), nextFirst = isLast ? uint(reach.x) : firstOther + BLOCK;
        barrier();
        if (SPARES_REGISTERS) copyTile(head, firstOther);
        else stageTile();
        if (!SPARES_REGISTERS) fetchTile(min(nextHead, endHead - 1), nextFirst);
        barrier();
        addBlock(firstOther, head);
        head = nextHead;
        firstOther = nextFirst;
    }
    if (RESULT == SOFTMAXES) {
        EACH_OF_4(turn, TURNS, finishSoftmax(turn))
    } else {
        [[dont_unroll]] for (uint block = firstStored - firstBlock; block < RESULT_BLOCKS; block++)
            finishGradient(block, false);
        [[dont_unroll]] for (uint block = 0; WITH_VALUES && block < DV_BLOCKS; block++) finishGradient(block, true);
    }
}
