"""Checkpoints, and the precision that each module is held in."""
