"""Language-model kernels for NVIDIA, AMD and Intel GPUs, through Vulkan."""
