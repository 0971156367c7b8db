# llama2.c's 15M TinyStories model, for a GPU. Give the stories with --data.
# The shape is from the table in llama2.c's README, and the settings are the defaults of its train.py.
# It used Llama 2's tokenizer: pass that file as --data.tokenizer, or one of the same size is trained.
data:
  tokenizer: sentencepiece
  vocab_size: 32000
model:
  dim: 288
  layers: 6
  heads: 6
  hidden: 768
  seq_len: 256
  dropout: 0.0
train:
  steps: 100_000
  batch_size: 128
  accumulate: 4
optim:
  name: adamw
  lr: 5e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  clip: 1.0
  schedule: cosine
  warmup: 1000
  min_lr: 0.0
