# Delaunay edges of 20 points, on 2 CPU cores.
task: set_to_graph
data:
  source: delaunay
  points: 20
  sets: {train: 100000, valid: 1000, test: 5000}
  shard_rows: 16384
model:
  attention: softmax
  layers: 3
  width: 48
  attention_width: 32
  heads: 4
  dropout: 0.0
  pairs: {scoring_layers: 1, scoring_width: 48}
train:
  workers: 2
  gpu: false
  steps: 7000
  batch_size: 32
  rate: 6.0e-3
  validate_every: 1000
