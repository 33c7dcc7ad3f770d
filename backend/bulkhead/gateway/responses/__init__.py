"""OpenAI's Responses API, with no stored state."""
