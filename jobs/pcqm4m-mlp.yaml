# The baseline MLPπ (S), as deep and wide as pcqm4m-small, on the paper's short schedule. For GPUs.
data:
  source: pcqm4m
model:
  kind: mlp
  layers: 8
  width: 256
  dropout: 0.1
train:
  steps: 100000
  batch_size: 1024
  rate: 1.0e-4
  warmup: 0.05
  clip: 5.0
