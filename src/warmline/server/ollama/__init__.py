"""Ollama's API. Its routes for embeddings are with the others, in `server/embeddings.py`."""
