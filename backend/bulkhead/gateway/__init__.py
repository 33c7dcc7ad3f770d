"""The OpenAI-style API: a process of its own, and a gRPC client of Triton."""
