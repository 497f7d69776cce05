"""Speculative decoding: who drafts tokens, how many are worth checking, and the steps that check them."""
