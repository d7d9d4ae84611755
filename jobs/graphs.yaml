# Your own graphs or hypergraphs: give data.path=FOLDER and data.targets=[COLUMN, ...].
task: graphs
data:
  source: graphs
  shard_rows: 4096
model:
  layers: 2
  width: 32
  attention_width: 8
  heads: 1
  readout_width: 32
  readout_heads: 4
  dropout: 0.1
  graphs:
    loss: squared
train:
  epochs: 100
  min_steps: 200
  patience: 30
  min_validate_every: 10
  batch_size: 32
  rate: 5.0e-3
  log_every: 20
# If the labels are of whole graphs, the keys under whole_graphs replace those of model and train.
whole_graphs:
  model:
    kind: composition
    layers: 4
    width: 64
    dropout: 0.0
  train:
    optimizer: muon
    zero_stage: 0
    patience: null  # Most of the gain comes as the learning rate decays.
    rate: 3.0e-3
    threads: 1  # Batches are small, and a second thread would compete with the loader's.
# Likewise if the labels are of nodes.
node_labels:
  model:
    kind: incidence
    layers: 4
    dropout: 0.2
  train:
    optimizer: muon
    zero_stage: 0
    patience: null
    rate: 1.0e-2
    clip: 0  # One norm would tie the learners' steps together.
    min_validate_every: 20
    threads: 1
# These apply instead if a step takes a sample of the graph: see train.sampling.
sampled_labels:
  model:
    kind: incidence
    layers: 2
    dropout: 0.2
  train:
    optimizer: muon
    zero_stage: 0
    patience: null
    rate: 1.0e-2
    clip: 0
    epochs: 10
    min_steps: 600
    batch_size: 512  # seeds
    micro_batch_size: 512
    min_validate_every: 100
    threads: 1
