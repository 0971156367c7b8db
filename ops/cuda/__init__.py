"""The CUDA back end: Triton kernels and cuBLAS, replayed as CUDA graphs. Activations are stored as [T, channels]."""
