// Takes a piece of floats apart and puts it together, bit for bit.

uint bitsOfPiece(DensePiece piece, uint i, uint type) {
    return type == F32 ? (i < 4 ? piece.front : piece.back)[i % 4] : bitsOf(piece.front[i / 2], i % 2 * 16, 16);
}

DensePiece pieceOfBits(uint bits[8], uint type) {
    uvec4 front = uvec4(bits[0], bits[1], bits[2], bits[3]), back = uvec4(bits[4], bits[5], bits[6], bits[7]);
    return DensePiece(type == F32 ? front : uvec4(front.xz, back.xz) | uvec4(front.yw, back.yw) << 16, back);
}

void storeDense(Address place, DensePiece piece, uint type) {
    Words4Out(place).at[0] = piece.front;
    if (type == F32) Words4Out(place).at[1] = piece.back;
}
