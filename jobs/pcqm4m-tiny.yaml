# PCQM4M on 2 CPU cores: the paper's architecture, narrow, on 8,192 random rows of each split.
data:
  source: pcqm4m
  max_rows: 8192
  shard_rows: 2048
model:
  layers: 4
  width: 64
  attention_width: 16
  heads: 2
  readout_width: 64
  readout_heads: 8
  dropout: 0.0
train:
  workers: 2
  gpu: false
  epochs: 15
  batch_size: 64
  rate: 1.5e-3
  log_every: 20
  checkpoint_every: 200
