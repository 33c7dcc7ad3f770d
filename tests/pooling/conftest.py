"""These tests run in one process, so that sentence-transformers is imported once."""
