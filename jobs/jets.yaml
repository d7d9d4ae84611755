# Vertex finding in jets, by the paper's recipe; for a GPU.
task: set_to_graph
data:
  source: jets
model:
  attention: softmax
  layers: 4
  width: 128
  attention_width: 128
  heads: 4
  pairs: {identity_path: false, scoring_layers: 1, scoring_width: 256, soft_f1: 1}
train:
  epochs: 400
  warmup: 0.25
  batch_size: 512
  micro_batch_size: 512
  rate: 2.0e-4
