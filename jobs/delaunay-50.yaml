# Delaunay edges of 50 points, by the paper's recipe; for a GPU.
task: set_to_graph
data:
  source: delaunay
  points: 50
  shard_rows: 8192
model:
  attention: softmax
  layers: 5
  width: 256
  attention_width: 256
  heads: 4
  pairs: {identity_path: false, scoring_layers: 2, scoring_width: 256}
train:
  epochs: 100
  warmup: 0.1
  batch_size: 32
  rate: 2.0e-4
