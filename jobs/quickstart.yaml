# The whole pipeline in a few minutes, on NCI molecules with extended Hückel gaps (not DFT labels).
data:
  source: nci
  shard_rows: 256
  featuriser:
    canonical: true
model:
  layers: 2
  width: 48
  attention_width: 16
  heads: 2
  readout_width: 32
  readout_heads: 4
  dropout: 0.0
train:
  workers: 2
  gpu: false
  epochs: 8
  batch_size: 64
  rate: 2.0e-3
  log_every: 10
  checkpoint_every: 100
examples:
  - {name: ethanol, smiles: CCO}
  - {name: benzene, smiles: c1ccccc1}
  - {name: aspirin, smiles: CC(=O)Oc1ccccc1C(=O)O}
  - {name: nitrobenzene, smiles: "O=[N+]([O-])c1ccccc1"}
