"""LoRA adapters: reading them, and what each does to a module."""
