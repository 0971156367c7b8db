# The austen preset on Apple silicon's GPU.
extends: austen
device: metal
model:
  heads: 2  # a head size of 64 suits MLX's fused attention
