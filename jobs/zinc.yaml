# ZINC-12k as graph tables, within the benchmark's 500,000 parameters: give data.path=FOLDER.
task: graphs
data:
  source: graphs
  targets: [y]
  shard_rows: 4096
model:
  kind: composition
  layers: 6
  width: 64
  pair_width: 16
  hops: 2
  dropout: 0.0
  graphs:
    select_by_mae: true  # A few outliers would decide the RMSE.
train:
  optimizer: muon
  zero_stage: 0
  epochs: 100
  batch_size: 64
  rate: 3.0e-3
  warmup: 0.03
  weight_decay: 0.1
  min_validate_every: 500
  threads: 1  # Batches are small, and a second thread would compete with the loader's.
