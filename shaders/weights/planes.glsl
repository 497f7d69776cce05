// Where a quantized weight's fields lie on the device; vkgemm/_weights/formats.py sizes the same layout.
// Each band of eight rows (codes.glsl) holds one plane for each field.

struct Row { Address band; uint inBand, k; };

const uint BLOCK_CHUNKS = BLOCK_WEIGHTS / 32;
const bool WHOLE_TILES = BLOCK_CHUNKS == 4 || BLOCK_CHUNKS == 8;  // whatever k is

uint rowBlocks(uint k) { return ceilDiv(k, BLOCK_WEIGHTS); }
uint chunkSlots(uint k) { return k / 32 * 8; }
uint blockPlaneAt(uint k) { return chunkSlots(k) * (LOW_BYTES + HIGH_BYTES + SIDE_BYTES); }
uint bandBytes(uint k) { return (blockPlaneAt(k) + rowBlocks(k) * 8 * BLOCK_BYTES + 15) & ~15u; }

Row quantizedRow(Address weights, uint row, uint k) {
    return Row(weights + uint64_t(row / 8) * bandBytes(k), row % 8, k);
}

Address highPlane(Row row) { return row.band + chunkSlots(row.k) * LOW_BYTES; }
Address sidePlane(Row row) { return row.band + chunkSlots(row.k) * (LOW_BYTES + HIGH_BYTES); }
Address blockPlane(Row row) { return row.band + blockPlaneAt(row.k); }

uint chunkSlot(Row row, uint chunk) { return slotInBand(row.inBand, chunk, row.k / 32, WHOLE_TILES); }

uint blockSlot(Row row, uint chunk) { return chunk / BLOCK_CHUNKS * 8 + row.inBand; }

#ifdef FOR_AMD_OR_INTEL
// AMD's loads add an unsigned 32-bit offset for nothing. A pointer's index is signed, and takes five instructions.
uvec4 loadSlot(Address plane, uint slot, uint bytes) { return loadField(plane + slot * bytes, 0, bytes); }
#else
#define loadSlot loadField
#endif

// The side field and the block's. A block's field of eight bytes fills both.
uvec2 loadScales(Row row, uint chunk, uint slot) {
    uint side = loadSlot(sidePlane(row), slot, SIDE_BYTES).x;
    uvec4 block = loadSlot(blockPlane(row), blockSlot(row, chunk), BLOCK_BYTES);
    return uvec2(SIDE_BYTES > 0 ? side : block.y, block.x);
}

Chunk loadChunk(Row row, uint chunk) {
    uint slot = chunkSlot(row, chunk);
    uvec4 low = loadSlot(row.band, slot, LOW_BYTES), high = loadSlot(highPlane(row), slot, HIGH_BYTES);
    uvec2 scales = loadScales(row, chunk, slot);
    return Chunk(low, high, scales.x, scales.y);
}

Piece loadPiece(Row row, uint chunk, uint piece) {
    uint slot = chunkSlot(row, chunk);
    uint low = loadWordOfPiece(row.band, slot, piece, LOW_BYTES);
    uint high = loadWordOfPiece(highPlane(row), slot, piece, HIGH_BYTES);
    uvec2 scales = loadScales(row, chunk, slot);
    return gatherCodes(Piece(low, high, scales.x, scales.y), piece);
}
