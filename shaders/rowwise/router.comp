#version 460
// Picks each token's experts and their weights. A workgroup does one token. An expert finds its place by counting those
// that beat it, which takes two barriers where rounds of maxima would take dozens. Ties go to the lower index.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/score_keys.glsl"

layout(constant_id = 1) const uint EXPERTS = 8;
layout(constant_id = 2) const uint CHOSEN = 2;
layout(constant_id = 3) const uint LOGIT_TYPE = F32;
layout(constant_id = 4) const uint BIAS_TYPE = ABSENT;
layout(constant_id = 5) const bool SIGMOID = false;  // or else the scores are a softmax
layout(constant_id = 6) const bool NORMALIZES = true;
layout(constant_id = 7) const uint GROUPS = 1;
layout(constant_id = 8) const uint CHOSEN_GROUPS = 1;
layout(constant_id = 9) const uint GROUP_TOP = 2;  // a group's score is the sum of so many of its best: 1 or 2
// The softmax over all experts cancels, unless something is added to a score or to their sum.
layout(constant_id = 10) const bool CANCELS = true;
layout(constant_id = 11) const uint SCALES_TYPE = ABSENT;  // of each expert's own factor

layout(push_constant) uniform Arguments {
    Address logits, bias, scales, weights, ids;
    uint tokens, logitStride;
    float eps, scale;
} p;

const uint FOURS = (EXPERTS + 15) / 16 * 4, GROUP_SIZE = EXPERTS / GROUPS;

shared uvec4 keys[FOURS];  // 0 is no expert
shared float logits[EXPERTS], scores[EXPERTS], chosen[CHOSEN], chosenScales[SCALES_TYPE == ABSENT ? 1 : CHOSEN];
shared uint groupKeys[GROUPS];

#define EACH_EXPERT(e) for (uint e = gl_LocalInvocationIndex; e < EXPERTS; e += THREADS)

float valueOf(uint key) { return uintBitsToFloat(key < 0x80000000u ? ~key : key & 0x7FFFFFFFu); }

float scoreOf(float logit) {
    if (SIGMOID) return logit < 0 ? exp(logit) / (1 + exp(logit)) : 1 / (1 + exp(-logit));
    if (CANCELS) return logit;
    float top = logit, sum = 0;
    for (uint e = 0; e < EXPERTS; e++) top = max(top, logits[e]);
    for (uint e = 0; e < EXPERTS; e++) sum += exp(logits[e] - top);
    return exp(logit - top) / sum;
}

// Hides the experts outside the best groups.
void chooseGroups() {
    for (uint group = gl_LocalInvocationIndex; group < GROUPS; group += THREADS) {
        uvec2 best = uvec2(0);
        for (uint e = group * GROUP_SIZE; e < (group + 1) * GROUP_SIZE; e++)
            best = uvec2(max(best.x, keys[e / 4][e % 4]), max(best.y, min(best.x, keys[e / 4][e % 4])));
        groupKeys[group] = GROUP_TOP == 1 ? best.x : keyOf(valueOf(best.x) + valueOf(best.y));
    }
    barrier();
    EACH_EXPERT(e) {
        uint own = e / GROUP_SIZE, place = 0;
        for (uint other = 0; other < GROUPS; other++)
            place += uint(groupKeys[other] > groupKeys[own] || (groupKeys[other] == groupKeys[own] && other < own));
        if (place >= CHOSEN_GROUPS) keys[e / 4][e % 4] = 0;
    }
    barrier();
}

// Short loops: one workgroup runs this code once, so in a model each new line of it is a miss in the cache.
uint placeOf(uint e) {
    uint own = keys[e / 4][e % 4];
    uvec4 places = uvec4(0);
    [[dont_unroll]] for (uint first = 0; first < FOURS; first += 4) {
        UNROLL for (uint i = 0; i < 4; i++) {
            uvec4 isEarlier = uvec4(lessThan(4 * (first + i) + uvec4(0, 1, 2, 3), uvec4(e)));
            places += uvec4(greaterThan(keys[first + i], own - isEarlier));
        }
    }
    return own == 0 ? EXPERTS : places.x + places.y + places.z + places.w;
}

float weightOf(uint place) {
    float sum = p.eps;
    for (uint i = 0; NORMALIZES && i < CHOSEN; i++) sum += CANCELS ? exp(chosen[i] - chosen[0]) : chosen[i];
    float weight = (CANCELS ? exp(chosen[place] - chosen[0]) : chosen[place]) / (NORMALIZES ? sum : 1) * p.scale;
    return SCALES_TYPE == ABSENT ? weight : weight * chosenScales[place];
}

void main() {
    uint token = groupIndex(), me = gl_LocalInvocationIndex;
    if (token >= p.tokens) return;
    EACH_EXPERT(e) logits[e] = loadOne(rowAddress(p.logits, token, p.logitStride, LOGIT_TYPE), e, LOGIT_TYPE);
    if (EXPERTS + me < 4 * FOURS) keys[(EXPERTS + me) / 4][(EXPERTS + me) % 4] = 0;
    if (!SIGMOID && !CANCELS) barrier();
    EACH_EXPERT(e) {
        scores[e] = scoreOf(logits[e]);
        // Where only the order counts, the logits have no ties from rounding.
        bool byLogits = BIAS_TYPE == ABSENT && (GROUPS == CHOSEN_GROUPS || GROUP_TOP == 1);
        keys[e / 4][e % 4] = keyOf(byLogits ? logits[e] : scores[e] + (BIAS_TYPE == ABSENT ? 0 : loadOne(p.bias, e, BIAS_TYPE)));
    }
    barrier();
    if (CHOSEN_GROUPS < GROUPS) chooseGroups();
    EACH_EXPERT(e) {
        uint place = placeOf(e);
        if (place >= CHOSEN) continue;
        chosen[place] = scores[e];
        if (SCALES_TYPE != ABSENT) chosenScales[place] = loadOne(p.scales, e, SCALES_TYPE);
        WordsOut(rowAddress(p.ids, token, CHOSEN, I32)).at[place] = e;
    }
    barrier();
    for (uint place = me; place < CHOSEN; place += THREADS)
        storeOne(rowAddress(p.weights, token, CHOSEN, F32), place, F32, weightOf(place));
}
