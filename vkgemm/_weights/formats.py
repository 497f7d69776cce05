"""The quantized formats that the kernels decode: one row here, and one file in shaders/formats."""

from collections.abc import Iterator
from dataclasses import dataclass

BAND_ROWS = 8
CHUNK_WEIGHTS = 32
WHOLE_ROW = 1 << 30  # as a block's length: longer than any row


@dataclass(frozen=True)
class Codebook:
    """A grid of the `gguf` package, and how build_shaders.py packs it into a format's table."""

    grid: str  # the class in gguf.quants
    base: int  # subtracted from each value
    pair_bits: tuple[int, ...]  # where each pair of values starts, in the two halves of a word


@dataclass(frozen=True, eq=False)
class Format:
    """A GGUF block format, and the fields that it has on the device (shaders/weights/planes.glsl)."""

    name: str
    block_weights: int
    gguf_bytes: int
    low_bytes: int  # these three are for each chunk of 32 weights
    high_bytes: int
    side_bytes: int
    block_bytes: int = 0  # for each block
    table_words: int = 0  # a look-up table in shared memory
    decode_cost: float = 2.0  # instructions for one weight, for the cost model
    codebook: Codebook | None = None  # what fills the table

    @property
    def source(self) -> str:
        """Names its file in shaders/formats, and its modules."""
        return self.name.lower()

    @property
    def constants(self) -> dict[str, int]:
        """What tells it from the other formats of its source."""
        return {}

    @property
    def bits(self) -> int:
        """Of a code."""
        return (self.low_bytes + self.high_bytes) // 4

    @property
    def k_multiple(self) -> int:
        return CHUNK_WEIGHTS if self.block_weights == WHOLE_ROW else self.block_weights

    def blocks(self, k: int) -> int:
        return -(-k // self.block_weights)

    def row_bytes(self, k: int) -> int:
        """The size of a row on the host."""
        if self.block_weights != WHOLE_ROW:
            return self.blocks(k) * self.gguf_bytes
        return self.blocks(k) * self.block_bytes + k * (self.gguf_bytes - self.block_bytes) // WHOLE_ROW

    def band_bytes(self, k: int) -> int:
        chunks = k // CHUNK_WEIGHTS * (self.low_bytes + self.high_bytes + self.side_bytes)
        return -(-BAND_ROWS * (chunks + self.blocks(k) * self.block_bytes) // 16) * 16

    def exponents_offset(self, rows: int, k: int) -> int:
        """One exponent byte for each row follows the last band."""
        return -(-rows // BAND_ROWS) * self.band_bytes(k)

    def device_bytes(self, rows: int, k: int) -> int:
        return self.exponents_offset(rows, k) + rows


class GroupFormat(Format):
    """Integers in groups. A host block is a scale and a zero of one float type, then codes, low bits first."""

    @property
    def source(self) -> str:
        return f"int{self.bits}"

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_WEIGHTS": self.block_weights, "BLOCK_BYTES": self.block_bytes}


class ScaledFormat(Format):
    """A host block is a float32 scale, then codes that each stand for a level, low bits first."""

    @property
    def family(self) -> str:
        return self.name.partition("_")[0]

    @property
    def source(self) -> str:
        return "nf4" if self.family == "FP4" else self.family.lower()

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_WEIGHTS": self.block_weights} | ({"IS_FP4": self.family == "FP4"} if self.bits == 4 else {})


class Nvfp4Format(Format):
    @property
    def source(self) -> str:
        return "nvfp4"

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_WEIGHTS": self.block_weights, "BLOCK_BYTES": self.block_bytes}

    @property
    def k_multiple(self) -> int:
        return 64


class Nvfp4RowFormat(Nvfp4Format, ScaledFormat):
    """After the scale comes a row of NVFP4 blocks."""


def _group_formats(bits: int) -> Iterator[GroupFormat]:
    """Scales and zeros are float16 where that loses nothing. For a whole row their size does not matter."""
    groups = [(f"G{size}{wide}", size, 8 if wide else 4) for size in (32, 64, 128) for wide in ("", "_F32")]
    low, high = {2: (8, 0), 3: (8, 4), 4: (16, 0), 8: (16, 16)}[bits]
    cost = 3.2 if bits == 3 else 2.2
    for name, size, header in (*groups, ("ROW", WHOLE_ROW, 8)):
        yield GroupFormat(f"INT{bits}_{name}", size, header + size * bits // 8, low, high, 0, header, decode_cost=cost)


# shaders/formats/common/iq1_levels.glsl and signed_grids.glsl read these layouts.
_IQ1_CODEBOOK = Codebook("IQ1_S", -1, (0, 2, 4, 6, 8, 10, 12, 14))


def _iq2_codebook(grid: str) -> Codebook:
    return Codebook(grid, 8, (0, 2, 8, 10))


def _iq3_codebook(grid: str) -> Codebook:
    return Codebook(grid, 0, (0, 8))


GGUF_FORMATS = {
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
        Format("IQ4_NL", 32, 18, 16, 0, 2, table_words=256, decode_cost=4.0),
        Format("IQ4_XS", 256, 136, 16, 0, 1, 2, table_words=256, decode_cost=4.0),
        Format("MXFP4", 32, 17, 16, 0, 1, decode_cost=3.0),
        Nvfp4Format("NVFP4", 64, 36, 16, 0, 2, decode_cost=3.2),
        Format("IQ1_S", 256, 50, 4, 2, 0, 2, table_words=1024, decode_cost=2.9, codebook=_IQ1_CODEBOOK),
        Format("IQ1_M", 256, 56, 4, 2, 1, 2, table_words=1024, decode_cost=3.3, codebook=_IQ1_CODEBOOK),
        Format("IQ2_XXS", 256, 66, 4, 4, 0, 2, table_words=256, decode_cost=3.7, codebook=_iq2_codebook("IQ2_XXS")),
        Format("IQ2_XS", 256, 74, 8, 0, 1, 2, table_words=512, decode_cost=3.8, codebook=_iq2_codebook("IQ2_XS")),
        Format("IQ2_S", 256, 82, 8, 2, 0, 2, table_words=1024, decode_cost=3.8, codebook=_iq2_codebook("IQ2_S")),
        Format("IQ3_XXS", 256, 98, 8, 4, 0, 2, table_words=256, decode_cost=4.2, codebook=_iq3_codebook("IQ3_XXS")),
        Format("IQ3_S", 256, 110, 8, 4, 2, 2, table_words=512, decode_cost=4.2, codebook=_iq3_codebook("IQ3_S")),
        Format("TQ1_0", 256, 54, 4, 2, 1, 2, table_words=270, decode_cost=2.6),
        Format("TQ2_0", 256, 66, 8, 0, 0, 2, decode_cost=1.8),
        Format("Q1_0", 128, 18, 4, 0, 0, 2, decode_cost=1.6),
        Format("Q2_0", 64, 18, 8, 0, 0, 2, decode_cost=1.8),
    )
}
GROUP_FORMATS = {row.name: row for bits in (2, 4, 8) for row in _group_formats(bits)}
# Those that only `load_safetensors` makes.
CHECKPOINT_FORMATS: dict[str, Format] = {
    row.name: row
    for row in (
        *(row for row in _group_formats(3) if not row.name.endswith("_F32")),
        ScaledFormat("FP8_G32", 32, 36, 16, 16, 0, 4, decode_cost=3.0),
        ScaledFormat("FP8_G128", 128, 132, 16, 16, 0, 4, decode_cost=3.0),
        ScaledFormat("FP8_ROW", WHOLE_ROW, 4 + WHOLE_ROW, 16, 16, 0, 4, decode_cost=3.0),
        ScaledFormat("NF4_G32", 32, 20, 16, 0, 0, 4, table_words=16, decode_cost=4.0),
        ScaledFormat("NF4_G64", 64, 36, 16, 0, 0, 4, table_words=16, decode_cost=4.0),
        ScaledFormat("FP4_G64", 64, 36, 16, 0, 0, 4, table_words=16, decode_cost=4.0),
        Nvfp4RowFormat("NVFP4_ROW", WHOLE_ROW, 4 + WHOLE_ROW // 64 * 36, 16, 0, 2, 4, decode_cost=3.3),
    )
}
OWN_FORMATS: dict[str, Format] = {**GROUP_FORMATS, **CHECKPOINT_FORMATS}  # GGUF has none of them
FORMATS: dict[str, Format] = {**GGUF_FORMATS, **OWN_FORMATS}
# Our own formats share their code, so a few stand for them all in tests and benchmarks.
TYPICAL_FORMATS = (
    *GGUF_FORMATS,
    *("INT2_G64", "INT4_G32", "INT4_G128", "INT8_G128_F32", "INT2_ROW"),
    *("INT3_G128", "FP8_G128", "NF4_G64", "NVFP4_ROW"),
)
DENSE_FORMATS = ("F32", "F16", "BF16")
