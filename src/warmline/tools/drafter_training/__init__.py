"""Trains a draft head on a model's own output. Needs PyTorch."""
