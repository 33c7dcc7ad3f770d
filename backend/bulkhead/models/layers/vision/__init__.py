"""Vision towers, which turn a tile of pixels into embeddings for the language model."""
