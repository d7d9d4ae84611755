# The paper's base (S,φ) model on its full schedule. For GPUs.
data:
  source: pcqm4m
model:
  layers: 8
  width: 512
  attention_width: 64
  heads: 4
  readout_width: 256
  readout_heads: 16
  dropout: 0.1
train:
  steps: 1000000
  batch_size: 1024
  rate: 2.0e-4
  warmup: 0.06
  clip: 5.0
