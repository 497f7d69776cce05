"""The machine code that RADV makes for AMD GPUs, run in an emulator: see scripts/radv-execute."""
