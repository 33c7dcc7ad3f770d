"""Speculative decoding: the proposers of draft tokens, and the verification of their drafts."""
