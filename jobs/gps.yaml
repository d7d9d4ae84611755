# Hyperedge prediction on DHNE's GPS triples: user, location, activity.
task: hyperedges
data:
  source: hypergraph
  valid_share: 0.05
model:
  layers: 0
  width: 64
  attention_width: 16
  heads: 2
  dropout: 0.0
train:
  score_copies: true  # as the paper does
  steps: 400
  batch_size: 512
  min_batches: 16
  micro_batch_size: 512
  rate: 6.0e-3
  validate_every: 100
  log_every: 20
