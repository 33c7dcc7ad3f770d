"""`python -m bulkhead.gpu_check`: checks and times the CUDA path, with no network, server or model."""
