"""The CPU back end: numba kernels over panels of tokens, recorded once and replayed by a pool of threads."""
