"""One decoder built from shared blocks, and a short description for each family."""
