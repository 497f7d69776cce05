// Elements of any type, for the general kernels. Types are constants, so whatever a type does not need is dropped.

// These continue the numbers of lib/elements.glsl. A number has no memory: its address is its value.
const uint BOOL = 8, I64 = 9, FLOAT_NUMBER = 10, WHOLE_NUMBER = 11;
// How four neighbours in a row are reached. WHOLE vectors need no branch for a row's end, so their loads start together.
const uint STRIDED = 0, VECTOR = 1, REPEATED = 2, WHOLE = 3;

const uint SIGN_BIT = 0x80000000u;
#define INFINITY (-MINUS_INFINITY)

// `real` is always set. For a float, `whole` is its truth.
struct Value { float real; int64_t whole; };
// The bits of four elements. Only int64 has `high`.
struct Four { uvec4 low, high; };

bool isFloat(uint type) { return type <= BF16 || type == E4M3 || type == E5M2 || type == FLOAT_NUMBER; }
uint itemBytes(uint type) { return type == I64 ? 8 : sizeOf(type); }

// Floats are told apart by their bits, which neither fast math nor flushed subnormals can change.
uint sizeBits(float value) { return floatBitsToUint(value) & ~SIGN_BIT; }
bool isZero(float value) { return sizeBits(value) == 0; }
bool isFinite(float value) { return sizeBits(value) < 0x7F800000u; }
bool hasSign(float value) { return floatBitsToUint(value) >= SIGN_BIT; }
float withSign(float size, bool sign) { return uintBitsToFloat(sizeBits(size) | (sign ? SIGN_BIT : 0)); }

// In the order of the numbers, with NaN last and the two zeros equal.
int rankOf(float value) {
    return isNaN(value) ? 0x7FFFFFFF : hasSign(value) ? -int(sizeBits(value)) : int(sizeBits(value));
}

Value ofReal(float real) { return Value(real, isZero(real) ? 0l : 1l); }
Value ofWhole(int64_t whole) { return Value(float(whole), whole); }
Value ofInt(int whole) { return Value(float(whole), int64_t(whole)); }
Value ofTruth(bool truth) { return ofInt(int(truth)); }

Value valueOf(uvec2 bits, uint type) {
    if (isFloat(type)) return ofReal(widen(bits.x, type == FLOAT_NUMBER ? F32 : type));
    if (type == BOOL) return ofTruth(bits.x != 0);
    if (type == I64 || type == WHOLE_NUMBER) return ofWhole(int64_t(packUint2x32(bits)));
    return ofInt(type == I8 ? bitfieldExtract(int(bits.x), 0, 8) : int(bits.x));
}

// Floats are rounded, and integers wrap.
uvec2 storedBits(Value value, uint type) {
    if (isFloat(type)) return uvec2(narrow(value.real, type), 0);
    if (type == BOOL) return uvec2(value.whole != 0, 0);
    return unpackUint2x32(uint64_t(value.whole)) & (type == I64 ? uvec2(~0u) : uvec2(type == I32 ? ~0u : 255, 0));
}

uvec2 bitsAt(Four four, uint i) { return uvec2(four.low[i], four.high[i]); }

void setBits(inout Four four, uint i, uvec2 bits) {
    four.low[i] = bits.x;
    four.high[i] = bits.y;
}

Address moved(Address address, int64_t elements, uint type) { return address + Address(elements * itemBytes(type)); }

uvec2 readOne(Address address, uint type) {
    if (type == FLOAT_NUMBER || type == WHOLE_NUMBER) return unpackUint2x32(address);
    return loadField(address, 0, itemBytes(type)).xy;
}

void writeOne(Address address, uint type, uvec2 bits) { storeField(address, 0, itemBytes(type), uvec4(bits, 0, 0)); }

// `count` of them exist, and at least one. The last is repeated for the others.
Four readFour(Address first, int step, uint count, uint type, uint access) {
    if (access == WHOLE || (access == VECTOR && count >= 4)) {
        uint bytes = itemBytes(type);
        uvec4 words = loadField(first, 0, min(4 * bytes, 16));
        if (bytes == 1) return Four(words.xxxx >> uvec4(0, 8, 16, 24) & 255, uvec4(0));
        if (bytes == 2) return Four(words.xxyy >> uvec4(0, 16, 0, 16) & 0xFFFF, uvec4(0));
        if (bytes == 4) return Four(words, uvec4(0));
        uvec4 more = loadField(first, 1, 16);
        return Four(uvec4(words.xz, more.xz), uvec4(words.yw, more.yw));
    }
    Four four = Four(uvec4(0), uvec4(0));
    UNROLL for (uint i = 0; i < 4; i++)
        setBits(four, i, readOne(access == REPEATED ? first : moved(first, int64_t(min(i, count - 1)) * step, type), type));
    return four;
}

void writeFour(Address first, int step, uint count, uint type, uint access, Four four) {
    if (access == WHOLE || (access == VECTOR && count >= 4)) {
        uint bytes = itemBytes(type);
        uvec4 low = four.low, words = low;
        if (bytes == 1) words.x = low.x | low.y << 8 | low.z << 16 | low.w << 24;
        if (bytes == 2) words.xy = low.xz | low.yw << 16;
        if (bytes == 8) words = uvec4(bitsAt(four, 0), bitsAt(four, 1));
        storeField(first, 0, min(4 * bytes, 16), words);
        if (bytes == 8) storeField(first, 1, 16, uvec4(bitsAt(four, 2), bitsAt(four, 3)));
        return;
    }
    UNROLL for (uint i = 0; i < 4; i++)
        if (i < count) writeOne(moved(first, int64_t(i) * step, type), type, bitsAt(four, i));
}
