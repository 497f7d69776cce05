"""ATen's operators, in tables by family."""
