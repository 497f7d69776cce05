// Up to eight inputs and y, of one shape and any strides. An invocation takes four neighbours in a row.

// A hex digit for each input.
layout(constant_id = 1) const uint TYPES = 0;
layout(constant_id = 2) const uint ACCESSES = 0;
layout(constant_id = 3) const uint INPUTS = 1;
layout(constant_id = 4) const uint Y_TYPE = F32;
layout(constant_id = 5) const uint Y_ACCESS = STRIDED;
layout(constant_id = 6) const bool ONE_ROW = true;
layout(constant_id = 9) const bool ONE_AXIS = false;  // of rows, which then needs no loop

layout(push_constant) uniform Arguments {
    Address in0, in1, in2, in3, in4, in5, in6, in7, y;
    Address table;               // for each outer axis, the innermost first: its size, and the nine strides
    ivec4 firstSteps, lastSteps;  // the inputs' strides along a row
    int yStep;
    uint width, rows, outerAxes;
} p;

const uint AXIS_WORDS = 10;

Address inputs[8], y;  // of this invocation's first element
uint count;            // of the elements from there to the end of the row

uint typeOf(uint slot) { return bitsOf(TYPES, 4 * slot, 4); }
uint accessOf(uint slot) { return bitsOf(ACCESSES, 4 * slot, 4); }
int stepOf(uint slot) { return slot < 4 ? p.firstSteps[slot % 4] : p.lastSteps[slot % 4]; }

// Of the invocations' four at this place in their order. False past the last, whose addresses it then gives.
bool findPlace(uint number) {
    uint fours = p.width / 4 + uint(p.width % 4 != 0), row = min(number, fours * p.rows - 1);
    uint column = 4 * (ONE_ROW ? row : takeDigit(row, fours));
    count = p.width - column;
    inputs = Address[](p.in0, p.in1, p.in2, p.in3, p.in4, p.in5, p.in6, p.in7);
    UNROLL for (uint i = 0; i < INPUTS; i++) inputs[i] = moved(inputs[i], int64_t(column) * stepOf(i), typeOf(i));
    y = moved(p.y, int64_t(column) * p.yStep, Y_TYPE);
    uint axes = ONE_ROW ? 0 : ONE_AXIS ? 1 : p.outerAxes;
    for (uint axis = 0; axis < axes; axis++) {
        Words sizes = Words(p.table + 4 * AXIS_WORDS * axis);
        int64_t at = axis + 1 < axes ? takeDigit(row, sizes.at[0]) : row;
        UNROLL for (uint i = 0; i < INPUTS; i++) inputs[i] = moved(inputs[i], at * int(sizes.at[1 + i]), typeOf(i));
        y = moved(y, at * int(sizes.at[9]), Y_TYPE);
    }
    return number < fours * p.rows;
}

Four readInput(uint slot) { return readFour(inputs[slot], stepOf(slot), count, typeOf(slot), accessOf(slot)); }
