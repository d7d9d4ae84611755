"""Settings, tasks, training, tracking, the registry and the command line.

The names in `__all__` are public, and so is `pipeline.extend`. The other modules are not.
"""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from pipeline.errors import RunError
from preprocess.common.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.api.model import Model
    from pipeline.api.training import Result

__all__ = ["RunError", "UserError", "load_model", "predict", "run"]

_Path = str | PathLike[str]


def run(job: _Path, settings: Mapping[str, Any] | None = None, data: Any = None) -> "Result":
    """Preprocesses, trains, evaluates and registers, as `hot run` does. Skips or resumes what
    exists.

    `job` is a shipped job's name or a YAML file, and `settings` has dotted keys, such as
    `{"train.epochs": 5}`. `data` takes the place of `data.path`: a DataFrame, a dictionary of graph
    tables, a PyG `Data`, dataset or list, a NetworkX graph, or a list of hyperedges.

    Raises `UserError` for a mistake in the settings or the data, and `RunError` if training fails.
    On an interrupt it writes a checkpoint, and then raises `KeyboardInterrupt`.
    """
    if not isinstance(settings, Mapping | None):
        raise UserError("settings must be a dictionary; give your data as data=…")
    from pipeline.api import training

    return training.run(fspath(job), settings or {}, data)


def load_model(
    model: _Path | Sequence[_Path],
    *,
    workdir: _Path = "hot-work",
    tracking_uri: str | None = None,
    trust_code: bool = False,
) -> "Model":
    """A function from rows to their predictions. It starts neither Ray nor DeepSpeed.

    `model` is what `hot predict` takes, or a list of such for an ensemble. `trust_code` lets a
    model run the code that it was trained with.
    """
    from pipeline.api.model import Model
    from pipeline.config.load import load_workspace

    workspace = load_workspace({"workdir": workdir, "mlflow.tracking_uri": tracking_uri})
    if not (references := [model] if isinstance(model, str | PathLike) else model):
        raise ValueError("the list of models is empty")
    return Model([*map(str, references)], workspace, bool(trust_code))


def predict(
    model: _Path | Sequence[_Path],
    rows: Any,
    *,
    complete: int | None = None,
    graph: Any = None,
    workdir: _Path = "hot-work",
    tracking_uri: str | None = None,
    trust_code: bool = False,
) -> "pd.DataFrame":
    """Loads a model as `load_model` does, and gives the rows with their predictions.

    A model of hyperedges may `complete` each row with that many nodes, and read a newer `graph`.
    """
    loaded = load_model(model, workdir=workdir, tracking_uri=tracking_uri, trust_code=trust_code)
    return loaded.predict(rows, complete=complete, graph=graph)
