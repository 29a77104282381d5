"""How quantised checkpoints store their weights."""
