// Loads and stores of dense elements. `type` is always a constant, so the branches cost nothing.

// The same numbers as ELEMENT_TYPES in vkgemm/_core/dtypes.py.
const uint F32 = 0, F16 = 1, BF16 = 2, I32 = 3, I8 = 4, U8 = 5, E4M3 = 6, E5M2 = 7, ABSENT = 255;

uint sizeOf(uint type) { return type == F32 || type == I32 ? 4 : type == F16 || type == BF16 ? 2 : 1; }

// A pointer's own index wraps at 4 GiB, so whatever may lie further off is reached through this.
Address rowAddress(Address array, uint row, uint stride, uint type) {
    return array + uint64_t(row) * stride * sizeOf(type);
}

// Whether the driver has promised to keep float16's subnormals. Block scales and small weights often are such.
layout(constant_id = 99) const bool KEEPS_SUBNORMALS = false;
const float LEAST_HALF = 1.0 / 16777216, LEAST_NORMAL_HALF = 1.0 / 16384;

vec2 widenHalves(uint bits) {
    if (KEEPS_SUBNORMALS) return unpackHalf2x16(bits);
    uvec2 each = uvec2(bits & 0xFFFFu, bits >> 16);
    vec2 subnormals = uintBitsToFloat(floatBitsToUint(vec2(each & 0x3FFu) * LEAST_HALF) | (each & 0x8000u) << 16);
    return mix(unpackHalf2x16(bits), subnormals, equal(each & 0x7C00u, uvec2(0)));
}

#ifdef HALF_MATH
// For a factor that brings subnormals among the normal numbers.
f16vec2 enlargedHalves(uint bits, f16vec2 factor) {
    return KEEPS_SUBNORMALS ? unpackFloat2x16(bits) * factor : f16vec2(widenHalves(bits) * vec2(factor));
}
#else
vec2 enlargedHalves(uint bits, vec2 factor) { return widenHalves(bits) * factor; }
#endif

#ifdef FLOAT8
bool isFloat8(uint type) { return type == E4M3 || type == E5M2; }

// Bytes 1 and 3 of a word as two float16 values, exactly. They are `float8Unit` times too small.
uint float8Halves(uint word, uint type) {
    if (type == E5M2) return word & 0xFF00FF00u;
    uint sizes = (word & 0x7F007F00u) >> 1;
    // Only the code of NaN carries into the top bit of the exponent.
    return (word & 0x80008000u) | sizes | ((sizes + 0x00800080u) & 0x40004000u);
}

float float8Unit(uint type) { return type == E4M3 ? 256 : 1; }

// In the order 0, 2, 1, 3, which needs no shuffle. Both operands of a product have it, so the sums are the same.
vec4 widenFloat8(uint word, uint type) {
    return vec4(widenHalves(float8Halves(word << 8, type)), widenHalves(float8Halves(word, type))) * float8Unit(type);
}
#endif

float widen(uint bits, uint type) {
#ifdef FLOAT8
    if (isFloat8(type)) return widenFloat8(bits, type).x;
#endif
    if (type == F32) return uintBitsToFloat(bits);
    if (type == F16) return widenHalves(bits).x;
    if (type == BF16) return uintBitsToFloat(bits << 16);
    if (type == U8) return float(bits);
    return float(type == I8 ? bitfieldExtract(int(bits), 0, 8) : int(bits));
}

vec2 widenTwo(uint bits, uint type) {
    return type == F16 ? widenHalves(bits) : uintBitsToFloat(uvec2(bits << 16, bits & 0xFFFF0000u));
}

// By its bits, because a compiler that assumes finite numbers drops `isnan`.
bool isNaN(float value) { return floatBitsToUint(value) << 1 > 0xFF000000u; }

// packHalf2x16 truncates on some drivers, so there the rounding is done by hand.
layout(constant_id = 96) const bool PACKS_TO_EVEN = false;

uint halfBits(float value) {
    if (PACKS_TO_EVEN) return packHalf2x16(vec2(value, 0));
    float size = abs(value);
    float shifter = 8192.0 * max(uintBitsToFloat(floatBitsToUint(size) & 0x7F800000u), LEAST_NORMAL_HALF);
    precise float rounded = (size + shifter) - shifter;
    uint magnitude = size >= 65520.0 ? 0x7C00u : packHalf2x16(vec2(rounded, 0));
    if (!KEEPS_SUBNORMALS && rounded < LEAST_NORMAL_HALF) magnitude = uint(rounded * (1 / LEAST_HALF));
    return magnitude | ((floatBitsToUint(value) >> 16) & 0x8000u);
}

uint narrow(float value, uint type) {
    uint bits = floatBitsToUint(value);
    if (type == F32) return bits;
    if (type == F16) return halfBits(value);
    if (type == BF16) return isNaN(value) ? 0x7FC0u : (bits + 0x7FFFu + bitsOf(bits, 16, 1)) >> 16;
    // Towards zero, and to the nearer end of int32 past it. NaN gives 0.
    if (isNaN(value)) return 0;
    return value >= 2147483648.0 ? 0x7FFFFFFFu : uint(int(max(value, -2147483648.0)));
}

uint narrowTwo(vec2 values, uint type) {
    return type == F16 && PACKS_TO_EVEN ? packHalf2x16(values) : narrow(values.x, type) | narrow(values.y, type) << 16;
}

float loadOne(Address array, uint index, uint type) { return widen(loadField(array, index, sizeOf(type)).x, type); }

void storeOne(Address array, uint index, uint type, float value) {
    storeField(array, index, sizeOf(type), uvec4(narrow(value, type)));
}

// From here on: floating-point types only, in arrays aligned to 16 bytes.

vec4 loadFour(Address array, uint four, uint type) {
    if (type == F32) return uintBitsToFloat(Words4(array).at[four]);
    uvec2 bits = Words2(array).at[four];
    return vec4(widenTwo(bits.x, type), widenTwo(bits.y, type));
}

void storeFour(Address array, uint four, uint type, vec4 values) {
    if (type == F32) Words4Out(array).at[four] = floatBitsToUint(values);
    else Words2Out(array).at[four] = uvec2(narrowTwo(values.xy, type), narrowTwo(values.zw, type));
}

// A piece is eight neighbours in a row: the unit in which kernels load and decode.
#define Eight mat2x4
struct DensePiece { uvec4 front, back; };  // `back` is used by float32 alone
const DensePiece ZERO_PIECE = DensePiece(uvec4(0), uvec4(0));

DensePiece fetchDense(Address row, uint piece, uint type) {
#ifdef FLOAT8
    if (isFloat8(type)) return DensePiece(uvec4(Words2(row).at[piece], 0, 0), uvec4(0));
#endif
    if (type == F32) return DensePiece(Words4(row).at[2 * piece], Words4(row).at[2 * piece + 1]);
    return DensePiece(Words4(row).at[piece], uvec4(0));
}

Eight widenEight(DensePiece bits, uint type) {
#ifdef FLOAT8
    if (isFloat8(type)) return Eight(widenFloat8(bits.front.x, type), widenFloat8(bits.front.y, type));
#endif
    if (type == F32) return Eight(uintBitsToFloat(bits.front), uintBitsToFloat(bits.back));
    return Eight(widenTwo(bits.front.x, type), widenTwo(bits.front.y, type),
                 widenTwo(bits.front.z, type), widenTwo(bits.front.w, type));
}

Eight loadEight(Address row, uint piece, uint type) { return widenEight(fetchDense(row, piece, type), type); }

void storeEight(Address row, uint piece, uint type, Eight values) {
    if (type == F32) {
        storeFour(row, 2 * piece, type, values[0]);
        storeFour(row, 2 * piece + 1, type, values[1]);
    } else {
        Words4Out(row).at[piece] = uvec4(narrowTwo(values[0].xy, type), narrowTwo(values[0].zw, type),
                                         narrowTwo(values[1].xy, type), narrowTwo(values[1].zw, type));
    }
}

// Eight float16 values in four words, by the driver's own rounding.
uvec4 packEight(Eight values) {
    return uvec4(packHalf2x16(values[0].xy), packHalf2x16(values[0].zw),
                 packHalf2x16(values[1].xy), packHalf2x16(values[1].zw));
}

float addProducts(vec4 a, vec4 b, float sum) { return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum)))); }
