// What every kernel starts with: typed pointers, and its place in the grid.
#extension GL_EXT_buffer_reference2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#ifdef HALF_MATH
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#ifdef MATRICES
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif
#ifdef DOT_PRODUCTS
#extension GL_EXT_integer_dot_product : require
#endif
#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

layout(local_size_x_id = 0) in;
const uint THREADS = gl_WorkGroupSize.x;

#define Address uint64_t
#define UNROLL [[unroll]]

// Unrolling by hand, for loops with large bodies. NVIDIA's compiler unrolls those too late to keep the arrays that
// they index in registers, which makes a kernel ten times slower. `count` is a constant, at most the number named.
// Mesa inlines every copy of a body before it drops the unused ones, so kernels that NVIDIA never gets use loops.
#ifdef FOR_AMD_OR_INTEL
#define EACH_OF_2(i, count, body) UNROLL for (uint i = 0; i < count; i++) { body; }
#define EACH_OF_4 EACH_OF_2
#define EACH_OF_8 EACH_OF_2
#define EACH_OF_16 EACH_OF_2
#define EACH_OF_32 EACH_OF_2
#else
#define AT(i, value, count, body) if (value < count) { uint i = value; body; }
#define TWO_FROM(i, first, count, body) AT(i, first, count, body) AT(i, first + 1, count, body)
#define EACH_OF_2(i, count, body) TWO_FROM(i, 0, count, body)
#define EACH_OF_4(i, count, body) EACH_OF_2(i, count, body) TWO_FROM(i, 2, count, body)
#define EACH_OF_8(i, count, body) EACH_OF_4(i, count, body) TWO_FROM(i, 4, count, body) TWO_FROM(i, 6, count, body)
#define EACH_OF_16(i, count, body) \
    EACH_OF_8(i, count, body) TWO_FROM(i, 8, count, body) TWO_FROM(i, 10, count, body) \
    TWO_FROM(i, 12, count, body) TWO_FROM(i, 14, count, body)
#define EACH_OF_32(i, count, body) EACH_OF_16(i, count, body) EACH_OF_16(i, int(count) - 16, i += 16; body)
#endif

#ifdef HALF_SUMS
#define Sum float16_t
#else
#define Sum float
#endif

// Read-only pointers let the driver use its faster caches, so each type has a reader and a writer.
#define POINTERS(Name, type, bytes) \
    layout(buffer_reference, buffer_reference_align = bytes) restrict readonly buffer Name { type at[]; }; \
    layout(buffer_reference, buffer_reference_align = bytes) buffer Name##Out { type at[]; };
POINTERS(Bytes, uint8_t, 1)
POINTERS(Shorts, uint16_t, 2)
POINTERS(Words, uint, 4)
POINTERS(Words2, uvec2, 8)
POINTERS(Words4, uvec4, 16)

// A zero that the compiler cannot see: no grid is that deep.
#define HIDDEN_ZERO (gl_NumWorkGroups.z >> 20)
// Unless it has promised otherwise, a compiler may drop a branch that gives a constant infinity or NaN.
layout(constant_id = 98) const bool KEEPS_INFINITIES = false;
#define MINUS_INFINITY uintBitsToFloat(0xFF800000u + (KEEPS_INFINITIES ? 0 : HIDDEN_ZERO))
#define NOT_A_NUMBER uintBitsToFloat(0x7FC00000u + (KEEPS_INFINITIES ? 0 : HIDDEN_ZERO))

uint ceilDiv(uint a, uint b) { return (a + b - 1) / b; }

uint takeDigit(inout uint index, uint base) {
    uint digit = index % base;
    index /= base;
    return digit;
}

// A pipeline whose dispatches start past the first workgroup must differ in its code from one whose dispatches do not.
// NVIDIA's driver 580 takes either from its cache for the other, and then runs the first part again and again.
layout(constant_id = 97) const bool IN_PARTS = false;

// The host folds one long row of workgroups into three axes, so a few past the end may run.
uint groupIndex() {
    uint row = gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z + (IN_PARTS ? HIDDEN_ZERO : 0);
    return gl_WorkGroupID.x + gl_NumWorkGroups.x * row;
}

// This invocation's row and column, in a grid of an even height. Shared memory serves two invocations in one go if
// they are one or two apart and read the same vector, so the lowest bit goes to the row and the next to the column.
uvec2 placeInGrid(uint width) {
    uint index = gl_LocalInvocationIndex;
    return uvec2(index / (2 * width) * 2 + index % 2, index / 2 % width);
}

// A field of 0, 1, 2, 4, 8 or 16 bytes.
uvec4 loadField(Address array, uint index, uint bytes) {
    if (bytes == 16) return Words4(array).at[index];
    if (bytes == 8) return uvec4(Words2(array).at[index], 0, 0);
    if (bytes == 4) return uvec4(Words(array).at[index], 0, 0, 0);
    if (bytes == 2) return uvec4(uint(Shorts(array).at[index]), 0, 0, 0);
    if (bytes == 1) return uvec4(uint(Bytes(array).at[index]), 0, 0, 0);
    return uvec4(0);
}

void storeField(Address array, uint index, uint bytes, uvec4 value) {
    if (bytes == 16) Words4Out(array).at[index] = value;
    if (bytes == 8) Words2Out(array).at[index] = value.xy;
    if (bytes == 4) WordsOut(array).at[index] = value.x;
    if (bytes == 2) ShortsOut(array).at[index] = uint16_t(value.x);
    if (bytes == 1) BytesOut(array).at[index] = uint8_t(value.x);
}

uint bitsOf(uint word, uint first, uint count) { return (word >> first) & ((1u << count) - 1); }

// Moves each of a number's four bits to the place that the table's hex digit for it names.
#define MOVE_BIT(number, table, bit) ((((number) >> bit) & 1u) << (((table) >> 4 * bit) & 15u))
#define MOVE_BITS(number, table) \
    (MOVE_BIT(number, table, 0) | MOVE_BIT(number, table, 1) | MOVE_BIT(number, table, 2) | MOVE_BIT(number, table, 3))
