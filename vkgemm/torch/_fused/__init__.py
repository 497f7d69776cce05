"""Each fused kernel as one `vkgemm::` operator, with its fake and its backward pass."""

from vkgemm.torch._fused import (
    attention,
    causal_conv,
    cross_entropy,
    delta_rule,
    experts,
    linear,
    lora,
    norms,
    rope,
    swiglu,
)

__all__ = [
    "attention",
    "causal_conv",
    "cross_entropy",
    "delta_rule",
    "experts",
    "linear",
    "lora",
    "norms",
    "rope",
    "swiglu",
]  # importing one defines its operators
