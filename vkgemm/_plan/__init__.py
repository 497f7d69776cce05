"""Pure functions from layouts and capabilities to plans. Nothing here touches Vulkan."""
