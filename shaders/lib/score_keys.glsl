// Keys that order as a router's scores do. NaN comes first, both zeros have one key, and no number has the key 0.
uint keyOf(float value) {
    uint bits = floatBitsToUint(value);
    return isNaN(value) ? ~0u : bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}
