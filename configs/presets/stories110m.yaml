# llama2.c's 110M TinyStories model, with the settings in the training guide of its README.
extends: stories15m
model:
  dim: 768
  layers: 12
  heads: 12
  hidden: 2048
  seq_len: 1024
  dropout: 0.1
train:
  steps: 200_000
  batch_size: 16
  accumulate: 8
optim:
  lr: 4e-4
