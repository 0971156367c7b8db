# A fixed recipe with AdamW and cosine decay, for which plait chooses only the rate. Give the data and a length.
data:
  vocab_size: 2048
model:
  dim: 256
  layers: 4
  heads: 4
  seq_len: 256
  dropout: 0.0
train:
  batch_size: 16
optim:
  name: adamw
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: cosine
  warmup: 100
