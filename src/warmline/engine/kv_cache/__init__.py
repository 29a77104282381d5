"""The paged KV cache: which blocks each sequence holds, prefix caching and eviction."""
