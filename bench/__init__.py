"""Measures vkgemm beside its peers, and reports on the results. README.md here says how."""
