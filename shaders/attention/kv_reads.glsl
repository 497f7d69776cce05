// Reads pieces of keys and values, in any of kv_formats.glsl. A quantized piece is its low, high and side words.

shared uint iq4Table[16];

// Needs a barrier before the first decode.
void loadIq4Table() {
    if ((K_TYPE == IQ4_NL || V_TYPE == IQ4_NL) && gl_LocalInvocationIndex < 16)
        iq4Table[gl_LocalInvocationIndex] = packHalf2x16(vec2(iq4Level(gl_LocalInvocationIndex), 0));
}

uint quantizedRow(Head head, uint key) { return head.firstRow + rowOfKey(key) * (PAGE > 0 ? head.rowStep : 1); }

// Zeros past the row's end.
DensePiece fetchKv(Head head, uint key, uint piece, uint width, uint type) {
    if (piece >= width / 8) return ZERO_PIECE;
    if (!isQuantized(type)) {
        Address column = head.start + piece * 8 * sizeOf(type);
        return fetchDense(column + uint64_t(rowOfKey(key)) * head.rowStep, 0, type);
    }
    KvChunk chunk = findChunk(head.start, quantizedRow(head, key), piece / 4, width, type);
    return DensePiece(uvec4(loadWordOfPiece(chunk.low, chunk.slot, piece % 4, 16),
                            loadWordOfPiece(chunk.high, chunk.slot, piece % 4, highBytes(type)),
                            loadField(chunk.side, chunk.slot, sideBytes(type)).x, 0), uvec4(0));
}

DensePiece fetchKey(uint key, uint piece) { return fetchKv(keysAt(key), key, piece, D, K_TYPE); }

// `piece` counts from the start of this workgroup's part of the values.
DensePiece fetchValue(uint key, uint piece) { return fetchKv(valuesAt(key), key, tile.column / 8 + piece, DV, V_TYPE); }

// Codes are centred on zero, and the offset moved to match.
Pair levelsOf(DensePiece bits, uint piece, uint pair, uint type) {
    return type == Q8_0     ? bytePair(bits.front.xy, pair, 128)
           : type == IQ4_NL ? TABLE_PAIR(iq4Table, bits.front.x, pair)
                            : codePair(bits.front.xy, codeWidths(type), piece % 4, pair, halfRange(type));
}

// The scale and the offset.
vec2 lineOf(DensePiece bits, uint type, float gain) {
    vec2 line = widenHalves(bits.front.z) * gain;
    return vec2(line.x, line.y + halfRange(type) * line.x);
}

Eight widenKv(DensePiece bits, uint piece, uint type, float gain) {
    if (!isQuantized(type)) return amplified(widenEight(bits, type), gain);
    vec2 line = lineOf(bits, type, gain);
    Eight levels = Eight(levelsOf(bits, piece, 0, type), levelsOf(bits, piece, 1, type),
                         levelsOf(bits, piece, 2, type), levelsOf(bits, piece, 3, type));
    return hasOffset(type) ? levels * line.x + line.y : levels * line.x;
}

#ifdef HALF_MATH

Pair decodeKvPair(DensePiece bits, uint piece, uint pair, uint type, float gain) {
    vec2 line = lineOf(bits, type, gain);
    Pair levels = levelsOf(bits, piece, pair, type);
    return hasOffset(type) ? fma(levels, Pair(line.x), Pair(line.y)) : levels * Pair(line.x);
}

// As float16.
uvec4 decodeKv(DensePiece bits, uint piece, uint type, float gain) {
    if (!isQuantized(type)) return type == F16 ? bits.front : packEight(amplified(widenEight(bits, type), gain));
    return uvec4(packFloat2x16(decodeKvPair(bits, piece, 0, type, gain)),
                 packFloat2x16(decodeKvPair(bits, piece, 1, type, gain)),
                 packFloat2x16(decodeKvPair(bits, piece, 2, type, gain)),
                 packFloat2x16(decodeKvPair(bits, piece, 3, type, gain)));
}

// At least the size of the piece's largest value.
float kvPeak(DensePiece bits, uint type) {
    if (!isQuantized(type)) return peakOf(widenEight(bits, type));
    vec2 line = abs(widenHalves(bits.front.z));
    return hasOffset(type) ? 2 * halfRange(type) * line.x + line.y : halfRange(type) * line.x;
}

#endif
