// The formats of keys and values. They are specialization constants, so that any two can be paired.
// The quantized ones lie as weights do (weights/planes.glsl): 16 low bytes for each chunk, then high bytes, then scales.
#include "lib/codes.glsl"

// After the dense types, as KV_TYPES in vkgemm/_plan/attention/problem.py.
const uint Q8_0 = 16, Q4_0 = 17, Q4_1 = 18, Q5_0 = 19, Q5_1 = 20, IQ4_NL = 21;

bool isQuantized(uint type) { return type >= Q8_0; }
bool hasOffset(uint type) { return type == Q4_1 || type == Q5_1; }
uint highBytes(uint type) { return type == Q8_0 ? 16 : type == Q5_0 || type == Q5_1 ? 4 : 0; }
uint sideBytes(uint type) { return hasOffset(type) ? 4 : 2; }
uvec2 codeWidths(uint type) { return uvec2(4, highBytes(type) / 4); }
float halfRange(uint type) { return type == IQ4_NL ? 128 : float(8 << highBytes(type) / 4); }

struct KvChunk { Address low, high, side; uint slot; };

KvChunk findChunk(Address array, uint row, uint chunk, uint width, uint type) {
    uint slots = width / 32 * 8;
    Address band = array + uint64_t(row / 8) * (slots * (16 + highBytes(type) + sideBytes(type)));
    return KvChunk(band, band + slots * 16, band + slots * (16 + highBytes(type)),
                   slotInBand(row % 8, chunk, width / 32, false));
}
