"""Planning for `linear` and `matmul`: calls -> problem -> choice (tilings, cost) -> lowering."""
