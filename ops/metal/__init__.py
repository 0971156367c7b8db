"""The back end for Apple silicon's GPU, written in MLX's built-in ops.

Activations are [T, channels] here, since MLX's fused ops take the last axis. Arrays are sliced and never `mx.split`:
MLX 0.32 can fail to compile a graph that splits one array twice.
"""
