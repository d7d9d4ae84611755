# Hyperedge prediction on DHNE's MovieLens triples: user, movie, tag.
task: hyperedges
data:
  source: hypergraph
  valid_share: 0.05
model:
  layers: 1
  width: 64
  attention_width: 16
  heads: 2
  dropout: 0.0
train:
  score_copies: true  # as the paper does
  steps: 600
  batch_size: 512
  min_batches: 16
  micro_batch_size: 512
  rate: 3.0e-3
  validate_every: 100
  log_every: 20
