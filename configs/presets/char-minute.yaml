# A character model of about 1 MB of text, in under a minute on two cores. Give the text with --data.
data:
  tokenizer: char
model:
  dim: 128
  layers: 4
  heads: 4
  seq_len: 128
  dropout: 0.0
  tie_embeddings: false
train:
  steps: 2400
  batch_size: 16
optim:
  name: muon
  lr: 8e-3
  betas: [0.8, 0.99]
  momentum: 0.9
  weight_decay: 0.3
  schedule: wsd
  warmup: 30
