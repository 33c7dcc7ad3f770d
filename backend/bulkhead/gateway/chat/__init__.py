"""The one pipeline behind every chat API: a `ChatRequest` goes in, and typed events come out."""
