"""The batches of sampled training, in which a seed is a labelled node, edge or hyperedge.

Label propagation reaches much further than a sample does. So the seeds are divided into folds, and
it runs once for each over the whole graph, without that fold's labels. A seed's whole neighbourhood
has the label inputs of the seed's fold.

Shape letters: N nodes, A seeds, K folds.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from pipeline.tasks.graphs.batch import GraphBatch, KnownLabels, PackedGraphs
from pipeline.tasks.graphs.collation import Collator, labelled_batch
from pipeline.tasks.graphs.lookup import rows_at
from pipeline.tasks.graphs.message_passing import IncidenceModel
from pipeline.tasks.graphs.neighbourhoods import Neighbourhoods, caps_at
from preprocess.shards.columns import Array
from preprocess.sources.hypergraphs.node_sets import below, seeded

FANOUT = 16
FEWEST_FOLDS, MOST_FOLDS = 2, 10


class SeedSampler:
    folds: Array  # [seeds] The copies of a row share one.

    def __init__(
        self, rows: pa.Table, model: IncidenceModel, collator: Collator, layers: int, fanout: int
    ) -> None:
        """`rows` is the whole training split."""
        packed, settings = PackedGraphs(rows, collator.schema), collator.settings
        self._labels, self._targets = packed.labels("asked", "targets"), collator.targets
        count = min(max(round(1 / settings.hidden_share), FEWEST_FOLDS), MOST_FOLDS)
        self._count = count if settings.label_inputs else 1
        self.folds = below(seeded(packed.items("first_copies").to_numpy(), 0), self._count)
        indexed = collator.indexed(rows, model)
        self._sets, (_, self._member_cap) = indexed.sets, caps_at(0, fanout)
        self.neighbourhoods = Neighbourhoods(indexed.graphs, layers, fanout, self._count)
        self._known: list[torch.Tensor] = []  # the fields of `KnownLabels`, each [N, K, ...]
        for fold in range(count if settings.label_inputs else 0):
            known = indexed.known(self._labels.take(self.folds != fold))
            # Half precision suffices for inputs, and these are the largest tables of a run.
            self._known = self._known or [
                each.new_empty((len(each), count, *each.shape[1:]), dtype=torch.half)
                for each in known
            ]
            for table, each in zip(self._known, known, strict=True):
                table[:, fold] = each

    def batch(self, seeds: Array, seed: int) -> GraphBatch:
        """`seeds` [A] count the training split's labelled rows. `seed` is the step's."""
        labels, folds = self._labels.take(seeds), self.folds[seeds]
        if self._sets:
            sets = self._sets.take(labels.rows, self._member_cap, seed)
            members, owners = sets.members.numpy()
            numbers, keys = pd.factorize(members * self._count + folds[owners])
            graphs, keys = self.neighbourhoods.around(keys, seed)
            pieces = [sets._replace(members=torch.from_numpy(np.stack([numbers, owners])))]
        else:
            graphs, keys = self.neighbourhoods.around(labels.rows * self._count + folds, seed)
            graphs = graphs._replace(walks=self.neighbourhoods.walks(labels.rows, seed))
            pieces = []
        known = [rows_at(table.flatten(0, 1), keys).float() for table in self._known]
        asked = labels._replace(rows=np.arange(len(seeds)))
        batch = labelled_batch(graphs, asked, self._targets)
        return replace(batch, known=KnownLabels(*known) if known else None, sets=(*pieces,))
