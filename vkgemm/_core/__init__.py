"""Plain data that every layer shares: errors, types, capabilities, quirks and the compiled modules."""
