# Hyperedge prediction and completion on any hypergraph.
task: hyperedges
data:
  source: hypergraph
model:
  kind: incidence
  layers: 1
  width: 64
  attention_width: 16  # This and heads are for model.kind=encoder.
  heads: 2
  dropout: 0.0
  hyperedges:
    scoring_dropout: 0.1
train:
  optimizer: muon
  zero_stage: 0
  steps: 400
  batch_size: 256
  min_batches: 16
  micro_batch_size: 256
  rate: 1.0e-2
  weight_decay: 0.3
  validate_every: 50
  log_every: 20
