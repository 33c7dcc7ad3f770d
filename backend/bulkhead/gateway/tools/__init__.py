"""A model's markup: how tools and reasoning get into a prompt, and how calls and reasoning are read back."""
