"""Models in Ollama's store, read in place."""
