# Your own table of molecules: give data.path=FILE and data.targets=[COLUMN, ...].
data:
  source: table
  shard_rows: 4096
  test_share: 0.1
  featuriser:
    descriptors: true
    chemistry: true
    huckel: true
model:
  kind: composition
  members: 3
  layers: 4
  width: 64
  attention_width: 16  # This and heads are for model.kind=lean or encoder.
  heads: 4
  dropout: 0.15
  molecules:
    loss: squared
train:
  optimizer: muon
  zero_stage: 0
  epochs: 20
  min_steps: 600
  patience: 15
  batch_size: 64
  min_batches: 24
  rate: 2.0e-3
  weight_decay: 0.3
  log_every: 20
  threads: 1  # Batches are small. More threads gain little, and stall when cores are busy.
