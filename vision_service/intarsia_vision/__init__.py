"""The vision service: turns images into embeddings in the cache Redis."""
