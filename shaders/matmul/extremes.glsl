// For kernels that multiply in float32. Rows near either end of its range would lose terms or overflow, so a workgroup
// that meets one runs again, with each row scaled as the float16 kernels' are (lib/exponents.glsl).
// A kernel defines X_TYPE before it includes this file.

#ifdef QUANTIZED
const bool WIDE_W = WIDE_SCALES, WATCHES_W = false;  // their exponents are stored
#else
const bool WIDE_W = WEIGHTS_SCALED, WATCHES_W = WIDE_W;
#endif
#ifdef SCALED
const bool WIDE_X = X_SCALING >= ROW_BLOCKS;
#elif defined(FACTORED)
const bool WIDE_X = true;  // an infinity needs the second run, in any type
#elif defined(TAKES_PROLOGUE)
const bool WIDE_X = X_TYPE != F16 || PROLOGUE != NO_PROLOGUE;
#else
const bool WIDE_X = X_TYPE != F16;
#endif
const bool MAY_RESCALE = WIDE_X || WIDE_W;
const uint FURTHEST_POWER = 50;  // of an ordinary row's peak

shared bool metExtreme;
shared uint xExponents[TILE_M], wExponents[TILE_N];

bool rescaled = false;

#ifndef TAKES_PROLOGUE
Eight givenPiece(uint i, uint piece) { return LOAD_GIVEN(i, piece, X_TYPE) * givenScale(i, piece * 8); }
#endif

// A barrier goes between this and `noteSize`.
void startWatching() {
    if (!MAY_RESCALE) return;
    if (gl_LocalInvocationIndex == 0) metExtreme = false;
    for (uint i = gl_LocalInvocationIndex; i < TILE_M; i += THREADS) xExponents[i] = 0;
    for (uint j = gl_LocalInvocationIndex; j < TILE_N; j += THREADS) wExponents[j] = 0;
}

// A size is a float's bits without the sign, which compare rightly even if subnormal.
uint largerSize(uint size, Eight values) {
    uvec4 four = max(floatBitsToUint(values[0]) << 1, floatBitsToUint(values[1]) << 1);
    return max(max(size, max(four.x, four.y)), max(four.z, four.w));
}

// Of the largest that this invocation saw in one row. A barrier goes between this and `mustRescale`.
void noteSize(uint size) {
    if (size != 0 && size >> 24 != 255 && (size >> 24) - (127 - FURTHEST_POWER) > 2 * FURTHEST_POWER) metExtreme = true;
}

bool mustRescale() { return MAY_RESCALE && metExtreme; }

uint sizeOfX(uint i) {
    uint size = 0;
    for (uint piece = tile.kFirst / 8 + gl_LocalInvocationIndex; piece * 8 < tile.kEnd; piece += THREADS)
        size = largerSize(size, givenPiece(i, piece));
    return size;
}

// `across` is for w stored as [k, n], whose columns all count as the largest of its rows.
uint sizeOfW(uint j, bool across) {
    uint size = 0;
#ifdef QUANTIZED
    if (!across) return uint(Bytes(p.wExponents).at[wRowOf(j)]) << 24;
    for (uint k = tile.kFirst + gl_LocalInvocationIndex; k < tile.kEnd; k += THREADS)
        size = max(size, uint(Bytes(p.wExponents).at[tile.wRow - tile.column + k]) << 24);
#else
    for (uint piece = tile.kFirst / 8 + gl_LocalInvocationIndex; piece * 8 < tile.kEnd; piece += THREADS)
        size = largerSize(size, decodePiece(fetchPiece(tileWeightRow(j), piece), 0, 1.0));
#endif
    return size;
}

void noteStoredSizes(bool across) {
    if (!WIDE_W || WATCHES_W) return;
    if (across) noteSize(sizeOfW(0, true));
    else for (uint j = gl_LocalInvocationIndex; j < TILE_N; j += THREADS) noteSize(sizeOfW(j, false));
}

// The whole workgroup must call it.
void startRescaling(bool across) {
    [[dont_unroll]] for (uint i = 0; i < tile.rows; i++) atomicMax(xExponents[i], sizeOfX(i) >> 24);
    [[dont_unroll]] for (uint j = 0; j < TILE_N; j++) atomicMax(wExponents[j], sizeOfW(j, across) >> 24);
    rescaled = true;
    barrier();
}

float xGain(uint i) { return rescaled ? gainOf(xExponents[min(i, tile.rows - 1)]) : 1; }
float wGain(uint j) { return rescaled ? gainOf(wExponents[j]) : 1; }
int sumShift(uint i, uint j) { return rescaled ? shiftOf(xExponents[i]) + shiftOf(wExponents[j]) : 0; }
