// weight = scale * level. A host block is a float32 scale, and then the codes, low bits first.

layout(constant_id = 12) const uint BLOCK_WEIGHTS = 128;  // longer than any row, for a whole row
#define WIDE_SCALES true
#define GGUF_BYTES (4 + min(BLOCK_WEIGHTS, p.k) / 8 * CODE_BITS)

uint ggufBlock(Bytes block) { return wordAt(block, 0); }

float scale(Piece bits, uint piece) { return uintBitsToFloat(bits.block); }
