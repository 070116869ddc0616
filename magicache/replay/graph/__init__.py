"""Load a stored graph and its kernels."""
