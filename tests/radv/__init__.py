"""The kernels on RADV, AMD's Vulkan driver in Mesa, with no GPU: scripts/radv compiles them, radv-execute runs them."""
