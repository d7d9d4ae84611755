# The paper's small (S,φ) model on its short schedule. For GPUs.
data:
  source: pcqm4m
model:
  layers: 8
  width: 256
  attention_width: 32
  heads: 4
  readout_width: 128
  readout_heads: 8
  dropout: 0.1
train:
  steps: 100000
  batch_size: 1024
  rate: 1.0e-4
  warmup: 0.05
  clip: 5.0
