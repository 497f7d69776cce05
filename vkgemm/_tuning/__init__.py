"""Measures an operation's candidates on request, and remembers the fastest."""
