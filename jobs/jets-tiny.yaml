# Vertex finding in jets on 2 CPU cores, on at most 50,000 jets of each split.
task: set_to_graph
data:
  source: jets
  max_rows: 50000
model:
  attention: softmax
  layers: 3
  width: 64
  attention_width: 64
  heads: 4
  dropout: 0.0
  pairs: {scoring_layers: 1, scoring_width: 64, soft_f1: 1}
train:
  workers: 2
  gpu: false
  steps: 1000
  batch_size: 128
  rate: 2.0e-3
  validate_every: 100
  log_every: 50
