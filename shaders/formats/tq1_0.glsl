// TQ1_0: stripes of 32, 16 and 4 bytes, each byte a base-3 fraction of five trits (four in the last); float16 d.
// weight = d * (trit - 1)
// On the device a piece is two base-3 numbers: five trits in a byte of `low`, and three in five bits of `high`,
// which runs on into `side`. The table turns each into 2-bit codes.
#define CUSTOM_PIECES
#define CODES_IN_SIDE

const uint POWERS_OF_3[5] = {1, 3, 9, 27, 81};
const uint LAST_THREE_AT = 243;  // in the table

uint ggufTrit(Bytes block, uint i) {
    uint first = i < 160 ? 0 : i < 240 ? 160 : 240, stripe = i < 160 ? 32 : i < 240 ? 16 : 4;
    uint fraction = byteAt(block, first / 5 + (i - first) % stripe);
    return (fraction * POWERS_OF_3[(i - first) / stripe] & 255) * 3 >> 8;
}

uvec2 ggufPiece(Bytes block, uint piece) {
    uvec2 numbers = uvec2(0);
    UNROLL for (uint i = 0; i < 8; i++) numbers[i / 5] += ggufTrit(block, 8 * piece + i) * POWERS_OF_3[i % 5];
    return numbers << piece % 4 * uvec2(8, 5);
}

uint ggufSide(Bytes block, uint chunk) { return ggufPiece(block, 4 * chunk + 3).y >> 16; }
uint ggufBlock(Bytes block) { return shortAt(block, 52); }

uint highWithSide(Piece bits, uint piece) { return bits.high | bits.side << 16; }

uint tableWord(uint i) {
    uint trits = i < LAST_THREE_AT ? i : (i - LAST_THREE_AT) * 243, codes = 0;
    UNROLL for (uint at = 0; at < 8; at++) codes |= placeCode(takeDigit(trits, 3), uvec2(2, 0), 0, at).x;
    return codes;
}

Pair levels(Piece bits, uint piece, uint pair) {
    uint codes = table[bitsOf(bits.low, 8 * piece, 8)] | table[LAST_THREE_AT + bitsOf(bits.high, 5 * piece, 5)];
    return codePair(uvec2(codes, 0), uvec2(2, 0), 0, pair, 1);
}

float scale(Piece bits, uint piece) { return widenHalves(bits.block).x; }
