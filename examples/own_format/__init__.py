"""A weight format of your own, through `vg.Kernel`."""
