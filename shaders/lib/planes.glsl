// Where a quantized weight's fields lie on the device; vkgemm/_formats.py sizes the same layout.
// Each band of eight rows (codes.glsl) holds one plane for each field.

struct Row { Address band; uint inBand, k; };

const uint BLOCK_CHUNKS = BLOCK_WEIGHTS / 32;

uint chunkSlots(uint k) { return k / 32 * 8; }
uint blockPlaneAt(uint k) { return chunkSlots(k) * (LOW_BYTES + HIGH_BYTES + SIDE_BYTES); }
uint bandBytes(uint k) { return (blockPlaneAt(k) + k / BLOCK_WEIGHTS * 8 * BLOCK_BYTES + 15) & ~15u; }

Row quantizedRow(Address weights, uint row, uint k) {
    return Row(weights + uint64_t(row / 8) * bandBytes(k), row % 8, k);
}

Address highPlane(Row row) { return row.band + chunkSlots(row.k) * LOW_BYTES; }
Address sidePlane(Row row) { return row.band + chunkSlots(row.k) * (LOW_BYTES + HIGH_BYTES); }
Address blockPlane(Row row) { return row.band + blockPlaneAt(row.k); }

uint chunkSlot(Row row, uint chunk) { return slotInBand(row.inBand, chunk, row.k / 32, BLOCK_CHUNKS % 4 == 0); }

uint blockSlot(Row row, uint chunk) { return chunk / BLOCK_CHUNKS * 8 + row.inBand; }

Chunk loadChunk(Row row, uint chunk) {
    uint slot = chunkSlot(row, chunk);
    return Chunk(loadField(row.band, slot, LOW_BYTES), loadField(highPlane(row), slot, HIGH_BYTES),
                 loadField(sidePlane(row), slot, SIDE_BYTES).x,
                 loadField(blockPlane(row), blockSlot(row, chunk), BLOCK_BYTES).x);
}

Piece loadPiece(Row row, uint chunk, uint piece) {
    uint slot = chunkSlot(row, chunk);
    Piece bits = Piece(loadWordOfPiece(row.band, slot, piece, LOW_BYTES),
                       loadWordOfPiece(highPlane(row), slot, piece, HIGH_BYTES),
                       loadField(sidePlane(row), slot, SIDE_BYTES).x,
                       loadField(blockPlane(row), blockSlot(row, chunk), BLOCK_BYTES).x);
    return gatherCodes(bits, piece);
}
