"""Higher-order Transformers on packed sparse tensors. Needs torch alone."""

from hot.encoder import Encoder, EncoderLayer
from hot.features import seed_projections
from hot.structure import Structure
from hot.tensor import SparseTensor

__all__ = ["Encoder", "EncoderLayer", "SparseTensor", "Structure", "seed_projections"]
