"""The loop and its state. No tensors, and no HTTP."""
