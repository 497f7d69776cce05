"""Weights that stay encoded on the device, `quantize_`, and weights that are joined into one product."""
