"""Devices, arrays and graphs, and `launch`, which runs a plan on them. Only this package knows a `Device`'s insides."""
