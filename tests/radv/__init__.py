"""Compiles the kernels with RADV, AMD's Vulkan driver in Mesa, on a machine with no GPU. Run it as scripts/radv."""
