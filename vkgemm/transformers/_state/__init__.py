"""What a layer keeps for a sequence."""
