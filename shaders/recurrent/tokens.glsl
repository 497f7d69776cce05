// Where a token lies, in arrays `[batch, p.tokens, ...]`.

// The strides are those of the batch's rows and of the tokens.
Address tokenAddress(Address array, ivec2 strides, uint row, uint token, uint type) {
    return array + Address((int64_t(row) * strides.x + int64_t(token) * strides.y) * sizeOf(type));
}

// In a result, which is contiguous.
Address resultAddress(Address result, uint row, uint token, uint width, uint type) {
    return result + (uint64_t(row) * p.tokens + token) * width * sizeOf(type);
}
