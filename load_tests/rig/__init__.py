"""What `compare.py` and `overload.py` are made of."""
