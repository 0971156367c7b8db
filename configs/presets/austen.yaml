# Jane Austen's six novels, with two mHC streams: about a minute on two cores.
data:
  path: bundled:austen
  tokenizer: bpe
  vocab_size: 2048
  val_fraction: 0.05
model:
  dim: 128
  layers: 4
  heads: 4
  seq_len: 128
  dropout: 0.0
  mhc:
    streams: 2
train:
  steps: 2400
  batch_size: 16
optim:
  name: adamw
  lr: 3e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: wsd
  warmup: 100
  router_lr: 0.1
