"""GGUF files, presented as a checkpoint in Transformers' layout so that the families need not know them."""
