"""The back end for Apple silicon's GPU, written in MLX's built-in ops."""
