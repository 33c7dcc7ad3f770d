"""Tool calls: what a request offers, how a model is held to it, and how its calls are read."""
