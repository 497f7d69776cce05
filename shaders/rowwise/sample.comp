#version 460
// Draws a token from each row of logits, with no sort. Top-k and top-p each come to a least logit, which is found a few
// bits at a time from histograms. Those add integers, so their order cannot change the result. The draw is the highest
// of the remaining logits after Gumbel noise. A workgroup does one row.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/scramble.glsl"
#include "rowwise/row_options.glsl"

layout(constant_id = 1) const uint TYPE = F32;

layout(push_constant) uniform Arguments {
    Address logits, result, temperature, topK, topP, minP, seed, step;
    uint rows, words, rowStride;
} p;

const uint BIN_BITS = 11, BINS = 1 << BIN_BITS, RUN = BINS / THREADS;
const uint LOWEST_KEY = 0x00800000u, INFINITE_KEY = 0xFF800000u, NAN_KEY = 0xFFFFFFFFu;  // the first is finite
const float WHOLE_MASS = 2147483648.0;

shared uint bins[BINS];
shared uvec2 reduced[THREADS], found;

Address logits;
float top, temperature;

// Keys order as their numbers do, and both zeros have one.
uint keyOf(float value) {
    uint bits = floatBitsToUint(value);
    return isNaN(value) ? NAN_KEY : bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float valueOf(uint key) { return uintBitsToFloat(key < 0x80000000u ? ~key : key & 0x7FFFFFFFu); }

float gapOf(float logit) { return (logit - top) / temperature; }

// Runs `body` with `word`, `logit` and `key`, for this invocation's share of those with at least the key `least`.
#define EACH_LOGIT(least, body) \
    for (uint piece = gl_LocalInvocationIndex; 8 * piece < p.words; piece += THREADS) { \
        Eight eight = loadEight(logits, piece, TYPE); \
        UNROLL for (uint e = 0; e < 8; e++) { \
            float logit = eight[e / 4][e % 4]; \
            uint word = 8 * piece + e, key = keyOf(logit); \
            if (word < p.words && key >= least) { body; } \
        } \
    }

// Of pairs of a key and a word. The earlier word wins a tie.
uvec2 better(uvec2 a, uvec2 b) { return a.x > b.x || (a.x == b.x && a.y < b.y) ? a : b; }

// The best pair of the workgroup, or else the sum of its pairs of floats.
uvec2 reduce(uvec2 own, bool adds) {
    uint me = gl_LocalInvocationIndex;
    barrier();
    for (uint span = THREADS / 2; span > 0; span /= 2) {
        if (me >= span && me < 2 * span) reduced[me] = own;
        barrier();
        uvec2 other = me < span ? reduced[me + span] : uvec2(0);
        own = adds ? floatBitsToUint(uintBitsToFloat(own) + uintBitsToFloat(other)) : better(own, other);
    }
    if (me == 0) reduced[0] = own;
    barrier();
    return reduced[0];
}

// The first bin at which the running total reaches `goal`, or the last; and what the bins before it leave of the goal.
uvec2 binReaching(uint goal) {
    uint me = gl_LocalInvocationIndex, own = 0;
    for (uint i = 0; i < RUN; i++) own += bins[me * RUN + i];
    uint total = own;
    for (uint span = 1; span < THREADS; span *= 2) {
        reduced[me].x = total;
        barrier();
        if (me >= span) total += reduced[me - span].x;
        barrier();
    }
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

// Exponential, and precise where it is small, since those draws decide.
float waitingTime(uint bits) {
    float chance = min((float(bits) + 0.5) / 4294967296.0, 0.99999994);
    return chance < 0.02 ? chance * (1 + chance * (0.5 + chance / 3)) : -log(1 - chance);
}

uint draw() {
    uint least = LOWEST_KEY;
    int topK = int(wordOption(p.topK, 1));
    float topP = floatOption(p.topP, 2), minP = floatOption(p.minP, 3);
    if (topK > 0 && topK < p.words) least = cutAt(least, topK, 0);
    if (topP < 1) {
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

void main() {
    if (groupIndex() >= p.rows) return;
    logits = rowAddress(p.logits, groupIndex(), p.rowStride, TYPE);
    uvec2 best = uvec2(0);
    EACH_LOGIT(0, best = better(best, uvec2(key, word)))
    best = reduce(best, false);
    top = valueOf(best.x);
    temperature = floatOption(p.temperature, 0);
    uint token = best.x < LOWEST_KEY || best.x == NAN_KEY ? ~0u : best.y;
    if (token != ~0u && best.x != INFINITE_KEY && temperature >= 1e-30) token = draw();
    if (gl_LocalInvocationIndex == 0) WordsOut(p.result).at[groupIndex()] = token;
}
