"""Attention, reduced to what the choice of kernel depends on."""

from typing import NamedTuple

from vkgemm._core.dtypes import FLOAT_TYPES, ITEM_SIZES, SHADER_TYPES
from vkgemm._weights.formats import FORMATS

# With their numbers in shaders/attention/kv_formats.glsl.
KV_TYPES = {name: SHADER_TYPES[name] for name in FLOAT_TYPES}
KV_TYPES |= {name: 16 + i for i, name in enumerate(("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"))}


class Problem(NamedTuple):
    heads: int  # of keys and values, over the whole batch
    rows: int  # queries, times the query heads that share one KV head
    keys: int  # that a row sees, on average
    d: int  # both are multiples of 8
    dv: int
    k_type: str
    v_type: str
    # The float16 numbers in which the matrix kernels hold an element: 2 for a high and a low part.
    q_terms: int = 1
    k_terms: int = 1
    values_in_keys: bool = False  # as in a latent cache
    is_paged: bool = False  # not in the tuning key, or the choices that releases stored for pages would be lost

    @property
    def has_half_cache(self) -> bool:
        return self.k_type == self.v_type == "F16"

    @property
    def score_products(self) -> int:
        return self.q_terms + self.k_terms - 1

    @property
    def tuning_key(self) -> str:
        terms = f", q_terms={self.q_terms}, k_terms={self.k_terms}" * (self.score_products > 1)
        return (
            f"Problem(heads={self.heads}, rows={self.rows}, keys={self.keys}, d={self.d}, dv={self.dv}"
            f", k_type='{self.k_type}', v_type='{self.v_type}'{terms}{', values_in_keys=True' * self.values_in_keys})"
        )


def terms_for(type: str) -> int:
    """Once it is scaled, bfloat16 fits in float16's digits. A quantized element is a product, which does not."""
    return 1 if type in ("F16", "BF16") else 2


def element_bytes(type: str) -> float:
    return FORMATS[type].gguf_bytes / FORMATS[type].block_weights if type in FORMATS else ITEM_SIZES[type]
