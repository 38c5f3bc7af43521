"""The CPU back end: explicit vector code, compiled by Numba."""
