"""Where eager mode calls the fused operators: ATen's composites, and transformers' layers."""

from vkgemm.torch._eager.composites import register_composites
from vkgemm.torch._eager.modules import watch_modules


def register_front_ends() -> None:
    register_composites()
    watch_modules()
