"""The means to write native code in Python: a tracing language, its compiler and a thread pool."""
