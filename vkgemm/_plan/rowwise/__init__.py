"""Planning for the small operations between products, which each treat an array row by row."""
