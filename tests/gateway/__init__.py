"""A package, so that its server stops with its last test."""
