# The paper's recipe for MovieLens and drug. Its GPS model has 0 layers and 4 scoring layers.
task: hyperedges
data:
  source: hypergraph
model:
  layers: 2
  width: 64
  attention_width: 128
  heads: 8
  dropout: 0.0
  hyperedges:
    scaling: column
    input_dropout: 0.25
    hide_batch: false
    evidence: false
    identity_path: false
    scoring_layers: 2
    scoring_dropout: 0.1
    reconstruction: 0.01
train:
  score_copies: true  # as the paper does
  epochs: 300
  batch_size: 96
  rate: 1.0e-3
  warmup: 0
  decay: false
  clip: 0
