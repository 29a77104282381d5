"""Where a model's files come from, and how each kind is read."""
