// Lines of floats, four at a time.

vec4 realsOf(Four four, uint type) {
    vec4 reals;
    UNROLL for (uint i = 0; i < 4; i++) reals[i] = valueOf(bitsAt(four, i), type).real;
    return reals;
}

vec4 readReals(uint at) { return realsOf(readX(at), X_TYPE); }

void writeReals(uint at, vec4 reals) {
    uvec4 bits;
    UNROLL for (uint i = 0; i < 4; i++) bits[i] = narrow(reals[i], Y_TYPE);
    writeY(at, Four(bits, uvec4(0)));
}

// Of those that lie inside the line.
float sumOf(vec4 terms, uint at) {
    terms = mix(vec4(0), terms, lessThan(at + uvec4(0, 1, 2, 3), uvec4(end)));
    return (terms.x + terms.y) + (terms.z + terms.w);
}
