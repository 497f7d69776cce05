"""Vulkan, with no knowledge of operations or formats. Importing `binding` loads the Vulkan loader."""
