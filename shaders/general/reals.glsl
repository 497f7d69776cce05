// Lines of floats, four at a time.

vec4 realsOf(Four four, uint type) {
    vec4 values;
    UNROLL for (uint i = 0; i < 4; i++) values[i] = valueOf(bitsAt(four, i), type).real;
    return values;
}

// A line of one batch stays in the registers, from `holdLine` on. A longer one is read again for each pass.
layout(constant_id = 11) const bool HOLDS_LINE = false;

vec4 reals[TURNS];

void readReals(uint first) { FOR_EACH_TURN(turn) reals[turn] = realsOf(readX(placeOf(first, turn)), X_TYPE); }

void holdLine() { if (HOLDS_LINE) readReals(start + 4 * lane); }

void readyReals(uint first) { if (!HOLDS_LINE) readReals(first); }

void writeReals(uint at, vec4 values) {
    if (at >= end) return;
    uvec4 bits;
    UNROLL for (uint i = 0; i < 4; i++) bits[i] = narrow(values[i], Y_TYPE);
    writeY(at, Four(bits, uvec4(0)));
}

// Of a contiguous array as long as the line.
vec4 readBeside(Address array, uint at, uint type, float absent) {
    if (type == ABSENT) return vec4(absent);
    at = at < end ? at : 0;
    return realsOf(readFour(moved(array, at, type), 1, p.lineLength - at, type, X_ACCESS == WHOLE ? WHOLE : VECTOR), type);
}

// Of those that lie inside the line.
float sumOf(vec4 terms, uint at) {
    if (X_ACCESS == WHOLE) return at < end ? (terms.x + terms.y) + (terms.z + terms.w) : 0;
    terms = mix(vec4(0), terms, lessThan(at + uvec4(0, 1, 2, 3), uvec4(end)));
    return (terms.x + terms.y) + (terms.z + terms.w);
}
