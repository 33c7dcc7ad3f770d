"""The routes for rerankers and classifiers, and what they share with `/v1/embeddings`."""
