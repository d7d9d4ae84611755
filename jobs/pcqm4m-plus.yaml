# All of PCQM4M on GPUs, with the composition encoder.
# NOT YET RUN: its sizes and learning rate are a guess.
data:
  source: pcqm4m
  featuriser:
    chemistry: true
    huckel: true
model:
  kind: composition
  layers: 12
  width: 256
  mlp_width: 512
  pair_width: 64
  hops: 3
  attention_width: 64  # This and heads are for model.kind=lean or encoder.
  heads: 8
  dropout: 0.05
train:
  optimizer: muon
  zero_stage: 0
  epochs: 100
  batch_size: 1024
  rate: 5.0e-4
  warmup: 0.02
  weight_decay: 0.05
