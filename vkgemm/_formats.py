"""The quantized formats that the kernels decode: one row here, and one file in shaders/formats."""

from dataclasses import dataclass

BAND_ROWS = 8
CHUNK_WEIGHTS = 32


@dataclass(frozen=True, eq=False)
class Format:
    """A GGUF block format, and the fields that it has on the device (shaders/lib/planes.glsl)."""

    name: str
    block_weights: int
    gguf_bytes: int
    low_bytes: int  # these three are for each chunk of 32 weights
    high_bytes: int
    side_bytes: int
    block_bytes: int = 0  # for each block
    table_words: int = 0  # a look-up table in shared memory
    decode_cost: float = 2.0  # instructions for one weight, for the cost model

    def row_bytes(self, k: int) -> int:
        """The size of a row in a GGUF file."""
        return k // self.block_weights * self.gguf_bytes

    def band_bytes(self, k: int) -> int:
        chunks = k // CHUNK_WEIGHTS * (self.low_bytes + self.high_bytes + self.side_bytes)
        return -(-BAND_ROWS * (chunks + k // self.block_weights * self.block_bytes) // 16) * 16

    def exponents_offset(self, rows: int, k: int) -> int:
        """One exponent byte for each row follows the last band."""
        return -(-rows // BAND_ROWS) * self.band_bytes(k)

    def device_bytes(self, rows: int, k: int) -> int:
        return self.exponents_offset(rows, k) + rows


FORMATS = {
    row.name: row
    for row in (
        Format("Q4_0", 32, 18, 16, 0, 2),
        Format("Q4_1", 32, 20, 16, 0, 4),
        Format("Q5_0", 32, 22, 16, 4, 2, decode_cost=3.0),
        Format("Q5_1", 32, 24, 16, 4, 4, decode_cost=3.0),
        Format("Q8_0", 32, 34, 16, 16, 2),
        Format("Q2_K", 256, 84, 8, 0, 2, 4, decode_cost=2.5),
        Format("Q3_K", 256, 110, 8, 4, 2, 2, decode_cost=3.3),
        Format("Q4_K", 256, 144, 16, 0, 2, 4, decode_cost=2.3),
        Format("Q5_K", 256, 176, 16, 4, 2, 4, decode_cost=3.3),
        Format("Q6_K", 256, 210, 16, 8, 2, 2, decode_cost=3.3),
        Format("IQ4_NL", 32, 18, 16, 0, 2, table_words=16, decode_cost=4.0),
        Format("IQ4_XS", 256, 136, 16, 0, 1, 2, table_words=16, decode_cost=4.0),
        Format("MXFP4", 32, 17, 16, 0, 1, decode_cost=3.0),
    )
}
DENSE_FORMATS = ("F32", "F16", "BF16")
