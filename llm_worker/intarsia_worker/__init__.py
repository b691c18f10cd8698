"""The LLM worker: claims jobs, splices embeddings and decodes."""
