"""Plans for the kernels of recurrent layers."""
