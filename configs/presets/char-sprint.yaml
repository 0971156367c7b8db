# A character model of about 1 MB of text, in a couple of seconds. Give the text with --data.
data:
  tokenizer: char
model:
  dim: 64
  layers: 2
  heads: 4
  seq_len: 64
  dropout: 0.0
train:
  steps: 700
  batch_size: 16
  log_every: 25
optim:
  name: muon
  lr: 1.5e-2
  betas: [0.8, 0.99]
  momentum: 0.85
  weight_decay: 0.0
  schedule: wsd
  warmup: 10
