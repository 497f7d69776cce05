"""Each fused kernel as one `vkgemm::` operator, with its fake and its backward pass."""

from vkgemm.torch._fused import attention, cross_entropy, delta_rule, experts, linear, lora, norms, rope

__all__ = [
    "attention",
    "cross_entropy",
    "delta_rule",
    "experts",
    "linear",
    "lora",
    "norms",
    "rope",
]  # importing one defines its operators
