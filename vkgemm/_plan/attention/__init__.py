"""Planning for attention and its cache: calls -> problem -> choice (tilings, cost) -> dispatches."""
