# PCQM4M on 2 CPU cores, with six composition encoders, Hückel features and Muon.
data:
  source: pcqm4m
  max_rows: 8192
  shard_rows: 2048
  featuriser:
    chemistry: true
    huckel: true
model:
  kind: composition
  members: 6
  layers: 4
  width: 64
  attention_width: 16  # This and heads are for model.kind=lean or encoder.
  heads: 4
  dropout: 0.05
train:
  gpu: false
  optimizer: muon
  zero_stage: 0
  epochs: 18
  batch_size: 64
  rate: 3.0e-3
  weight_decay: 0.3
  log_every: 20
  checkpoint_every: 500
  threads: 1  # Batches are small. More threads gain little, and stall when cores are busy.
