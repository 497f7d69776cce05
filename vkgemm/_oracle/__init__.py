"""The right answers in float64 NumPy, and how far a result may be from them."""
