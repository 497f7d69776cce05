#version 460
// Draws a token from each row of logits, with no sort. Top-k and top-p each come to a least logit, which is found a few
// bits at a time from histograms. Those add integers, so their order cannot change the result. The draw is the highest
// of the remaining logits after Gumbel noise. A workgroup does one row.
// For long rows a first dispatch finds the top of each segment, so that most segments need never be read.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/scramble.glsl"
#include "rowwise/row_options.glsl"

layout(constant_id = 1) const uint TYPE = F32;
layout(constant_id = 3) const bool HAS_TOPS = false;
layout(constant_id = 4) const bool FINDS_TOPS = false;

layout(push_constant) uniform Arguments {
    Address logits, result, temperature, topK, topP, minP, seed, step;
    Address tops;  // keys: [rows, segments]
    uint rows, words, rowStride;
} p;

const uint BIN_BITS = 11, BINS = 1 << BIN_BITS, RUN = BINS / THREADS;
const uint LOWEST_KEY = 0x00800000u, INFINITE_KEY = 0xFF800000u, NAN_KEY = 0xFFFFFFFFu;  // the first is finite
const uint SEGMENT_PIECES = 8, FAN = 16;
const uint LIST_SHIFT = 16;  // the bins then span 16 doublings of a logit
const float WHOLE_MASS = 2147483648.0;
const uint MOST_FEW = THREADS < 256 ? THREADS : 256;

shared uint bins[BINS], fanSums[THREADS / FAN];
shared uvec2 reduced[THREADS], found;
shared uint listed[THREADS], listLength;  // the segments that matter, in order

Address logits, tops;
float top, temperature;
bool isListed = false;

// Keys order as their numbers do, and both zeros have one.
uint keyOf(float value) {
    uint bits = floatBitsToUint(value);
    return isNaN(value) ? NAN_KEY : bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float valueOf(uint key) { return uintBitsToFloat(key < 0x80000000u ? ~key : key & 0x7FFFFFFFu); }

float gapOf(float logit) { return (logit - top) / temperature; }

uint segmentCount() { return ceilDiv(p.words, 8 * SEGMENT_PIECES); }

uint piecesToRead() { return isListed ? listLength * SEGMENT_PIECES : ceilDiv(p.words, 8); }

// Runs `body` with `word`, `logit` and `key`, for this invocation's share of those with at least the key `least`.
#define EACH_LOGIT(least, body) \
    for (uint i = gl_LocalInvocationIndex; i < piecesToRead(); i += THREADS) { \
        uint piece = isListed ? listed[i / SEGMENT_PIECES] * SEGMENT_PIECES + i % SEGMENT_PIECES : i; \
        Eight eight = loadEight(logits, min(piece, (p.words - 1) / 8), TYPE); \
        UNROLL for (uint e = 0; e < 8; e++) { \
            float logit = eight[e / 4][e % 4]; \
            uint word = 8 * piece + e, key = keyOf(logit); \
            if (word < p.words && key >= least) { body; } \
        } \
    }
#define EACH_TOP(body) \
    for (uint segment = gl_LocalInvocationIndex; segment < segmentCount(); segment += THREADS) { \
        uint key = Words(tops).at[segment]; \
        body; \
    }

// Of pairs of a key and a word. The earlier word wins a tie.
uvec2 better(uvec2 a, uvec2 b) { return a.x > b.x || (a.x == b.x && a.y < b.y) ? a : b; }

// The best pair of the workgroup, or else the sum of its pairs of floats.
uvec2 reduce(uvec2 own, bool adds) {
    uint me = gl_LocalInvocationIndex;
    barrier();
    UNROLL for (uint count = THREADS; count > 1; count = ceilDiv(count, FAN)) {
        uint span = ceilDiv(count, FAN);
        if (me >= span && me < count) reduced[me] = own;
        barrier();
        for (uint i = me + span; me < span && i < count; i += span)
            own = adds ? floatBitsToUint(uintBitsToFloat(own) + uintBitsToFloat(reduced[i])) : better(own, reduced[i]);
    }
    if (me == 0) reduced[0] = own;
    barrier();
    return reduced[0];
}

// The sum over this invocation and those before it, in two rounds, since barriers are most of this kernel's time.
uint runningTotal(uint own) {
    uint me = gl_LocalInvocationIndex, total = own;
    reduced[me].x = own;
    barrier();
    if (me < THREADS / FAN) {
        uint sum = 0;
        UNROLL for (uint i = 0; i < FAN; i++) {
            reduced[me * FAN + i].y = sum;
            sum += reduced[me * FAN + i].x;
        }
        fanSums[me] = sum;
    }
    barrier();
    for (uint i = 0; i < me / FAN; i++) total += fanSums[i];
    return total + reduced[me].y;
}

// The first bin at which the running total reaches `goal`, or the last; and what the bins before it leave of the goal.
uvec2 binReaching(uint goal) {
    uint me = gl_LocalInvocationIndex, own = 0;
    for (uint i = 0; i < RUN; i++) own += bins[me * RUN + i];
    uint total = runningTotal(own);
    if (total - own < goal && (total >= goal || me == THREADS - 1)) {
        uvec2 place = uvec2(me * RUN, goal - (total - own));
        for (uint i = 1; i < RUN && bins[place.x] < place.y; i++) place = uvec2(place.x + 1, place.y - bins[place.x]);
        found = place;
    }
    barrier();
    return found;
}

// The highest key such that the logits from it upwards weigh `goal`. Each weighs its share of `unit`, or 1 if that is 0.
uint cutAt(uint least, uint goal, float unit) {
    uint highest = keyOf(top);
    for (int shift = 2 * int(BIN_BITS); shift >= 0; shift -= int(BIN_BITS)) {
        for (uint i = gl_LocalInvocationIndex; i < BINS; i += THREADS) bins[i] = 0;
        barrier();
        EACH_LOGIT(least, uint bin = (highest - key) >> shift;
                   uint weight = unit == 0 ? 1 : uint(exp(gapOf(logit)) * unit + 0.5);
                   if (key <= highest && bin < BINS && weight > 0) atomicAdd(bins[bin], weight))
        barrier();
        uvec2 place = binReaching(goal);
        highest -= uint(min(uint64_t(place.x) << shift, uint64_t(highest - least)));
        goal = place.y;
    }
    return highest;
}

// Lists the segments that can hold one of the `count` highest logits: there are that many tops in them already.
// Gives a key that those logits all reach.
uint listSegments(uint count) {
    uint me = gl_LocalInvocationIndex, highest = keyOf(top), own = 0;
    for (uint i = me; i < BINS; i += THREADS) bins[i] = 0;
    barrier();
    EACH_TOP(atomicAdd(bins[min((highest - key) >> LIST_SHIFT, BINS - 1)], 1))
    barrier();
    uint bin = binReaching(count).x, reach = (bin + 1) << LIST_SHIFT;
    if (bin == BINS - 1) return LOWEST_KEY;
    EACH_TOP(own += uint(highest - key < reach))
    uint end = runningTotal(own);
    if (me == THREADS - 1) listLength = end;
    EACH_TOP(if (highest - key < reach && end <= THREADS) listed[end - own--] = segment)
    barrier();
    isListed = listLength <= THREADS;
    return highest - min(reach - 1, highest - LOWEST_KEY);
}

// Both cuts at once, or 0 unless only a few logits reach `least`. Each compares itself with the rest, in four barriers.
uint cutAmongFew(uint least, uint topK, float topP) {
    uint me = gl_LocalInvocationIndex;
    if (me == 0) found = uvec2(0, NAN_KEY);  // their number, and the cut
    barrier();
    EACH_LOGIT(least, uint at = atomicAdd(found.x, 1); if (at < MOST_FEW) bins[at] = key)
    barrier();
    uint count = found.x, key = bins[me], higher = 0, total = 0, above = 0;
    if (count > MOST_FEW) return 0;
    for (uint i = 0; me < count && i < count; i++) higher += uint(bins[i] > key);
    if (me < count) bins[MOST_FEW + me] = higher < topK ? uint(exp(gapOf(valueOf(key))) * (WHOLE_MASS / 256) + 0.5) : 0;
    barrier();
    for (uint i = 0; me < count && i < count; i++) {
        total += bins[MOST_FEW + i];
        above += bins[i] > key ? bins[MOST_FEW + i] : 0;
    }
    if (me < count && higher < topK && !(topP < 1 && above >= max(topP * total, 1))) atomicMin(found.y, key);
    barrier();
    return found.y;
}

// Exponential, and precise where it is small, since those draws decide.
float waitingTime(uint bits) {
    float chance = min((float(bits) + 0.5) / 4294967296.0, 0.99999994);
    return chance < 0.02 ? chance * (1 + chance * (0.5 + chance / 3)) : -log(1 - chance);
}

uint draw() {
    uint least = LOWEST_KEY;
    int topK = int(wordOption(p.topK, 1));
    float topP = floatOption(p.topP, 2), minP = floatOption(p.minP, 3);
    uint bound = HAS_TOPS && topK > 0 && topK < THREADS ? listSegments(topK) : LOWEST_KEY;
    uint cut = isListed ? cutAmongFew(bound, topK, topP) : 0;
    if (cut > 0) least = cut;
    else if (topK > 0 && topK < p.words) least = cutAt(least, topK, 0);
    if (cut == 0 && topP < 1) {
        float sum = 0;
        EACH_LOGIT(least, sum += exp(gapOf(logit)))
        sum = uintBitsToFloat(reduce(uvec2(floatBitsToUint(sum), 0), true).x);
        least = cutAt(least, uint(max(topP * WHOLE_MASS, 1)), WHOLE_MASS / sum);
    }
    float leastGap = minP > 0 ? min(log(minP), 0) : valueOf(LOWEST_KEY);
    // A row with a seed of its own draws the same wherever it is in the batch.
    uint seed = scrambled(wordOption(p.seed, 4) + 0x9E3779B9u), step = wordOption(p.step, 5);
    uvec2 stream = uvec2(scrambled(seed + step), scrambled(scrambled(seed ^ ~step) + (isPerRow(4) ? 0 : groupIndex())));
    uvec2 best = uvec2(0);
    EACH_LOGIT(least, float noise = -log(waitingTime(scrambled(scrambled(word + stream.x) ^ stream.y)));
               if (key == keyOf(top) || gapOf(logit) >= leastGap)
                   best = better(best, uvec2(keyOf(gapOf(logit) + noise), word)))
    return reduce(best, false).y;
}

// The best pair of a segment.
uvec2 bestOf(uint segment) {
    uvec2 best = uvec2(0);
    UNROLL for (uint i = 0; i < SEGMENT_PIECES; i++) {
        uint piece = segment * SEGMENT_PIECES + i;
        Eight eight = loadEight(logits, min(piece, (p.words - 1) / 8), TYPE);
        UNROLL for (uint e = 0; e < 8; e++)
            if (8 * piece + e < p.words) best = better(best, uvec2(keyOf(eight[e / 4][e % 4]), 8 * piece + e));
    }
    return best;
}

void main() {
    uint row = FINDS_TOPS ? groupIndex() * THREADS + gl_LocalInvocationIndex : groupIndex();
    uint ownSegment = FINDS_TOPS ? takeDigit(row, segmentCount()) : 0;
    if (row >= p.rows) return;
    logits = rowAddress(p.logits, row, p.rowStride, TYPE);
    tops = rowAddress(p.tops, row, segmentCount(), I32);
    if (FINDS_TOPS) {
        WordsOut(tops).at[ownSegment] = bestOf(ownSegment).x;
        return;
    }
    uvec2 best = uvec2(0);
    if (HAS_TOPS) { EACH_TOP(best = better(best, uvec2(key, segment))) }
    else { EACH_LOGIT(0, best = better(best, uvec2(key, word))) }
    best = reduce(best, false);
    top = valueOf(best.x);
    temperature = floatOption(p.temperature, 0);
    uint token = best.x < LOWEST_KEY || best.x == NAN_KEY ? ~0u : best.y;
    if (token != ~0u && best.x != INFINITE_KEY && temperature >= 1e-30) token = draw();
    else if (HAS_TOPS && token != ~0u && gl_LocalInvocationIndex == 0) token = bestOf(token).y;
    if (gl_LocalInvocationIndex == 0) WordsOut(p.result).at[groupIndex()] = token;
}
