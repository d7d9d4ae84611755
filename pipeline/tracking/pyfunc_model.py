"""The entry point that MLflow stores with a model, and runs to load it."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

PACKAGES = ("hot", "pipeline", "preprocess")


@contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    """The caller may have a `pipeline.py` of their own, or another release of these packages."""

    def unload() -> dict[str, Any]:
        names = [name for name in sys.modules if name.partition(".")[0] in PACKAGES]
        return {name: sys.modules.pop(name) for name in names}

    callers_modules = unload()
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        unload()
        sys.modules.update(callers_modules)


class Model(PythonModel):
    _skip_type_hint_validation = True  # The signature is given, and checked, apart.

    def load_context(self, context: Any) -> None:
        with _importing_from(context.artifacts["code"]):
            module = importlib.import_module("pipeline.inference.predictor")
            self.predictor = module.Predictor.open(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        frame = self.predictor.serve(model_input, (params or {}).get("complete") or None)
        # MLflow's server would write NaN, which is no JSON. It writes these gaps as null.
        for name, cells in frame.loc[:, frame.isna().any()].items():
            if cells.dtype.kind == "f":
                frame[name] = cells.astype("Float64")
            elif cells.dtype.kind == "O":
                frame[name] = cells.astype(object).where(cells.notna(), None)
        return frame


set_model(Model())
