"""The kernels on the compilers of Mesa for AMD (RADV) and Intel (ANV), with no GPU: scripts/radv and scripts/anv."""
