"""The HTTP server: one file an API, over the same turns as the Python interface."""
