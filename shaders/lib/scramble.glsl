// The finalizer of MurmurHash3, as a source of random bits that depend on nothing but a counter.
uint scrambled(uint bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
    return bits ^ bits >> 16;
}
