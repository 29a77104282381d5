"""Speculative decoding: the drafters, and the choice of how much to draft."""
