"""Higher-order Transformers on packed sparse tensors. Needs torch alone.

Start with `reference.py`, which defines every layer in plain loops.
"""

from hot.attention import fuse_attention
from hot.classes import Hyperedges
from hot.composition import CompositionEncoder
from hot.encoder import Encoder, EncoderLayer
from hot.features import seed_projections
from hot.incidence import IncidenceEncoder, Incidences
from hot.linear import EquivariantMLP, Linear
from hot.structure import Structure
from hot.tensor import SparseTensor

__all__ = [
    "CompositionEncoder",
    "Encoder",
    "EncoderLayer",
    "EquivariantMLP",
    "Hyperedges",
    "IncidenceEncoder",
    "Incidences",
    "Linear",
    "SparseTensor",
    "Structure",
    "fuse_attention",
    "seed_projections",
]
