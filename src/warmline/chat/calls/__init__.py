"""Tool calls in any `CallFormat`: reading them, writing them, and their grammar."""
