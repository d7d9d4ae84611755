"""Regression and classification targets: their scaling, loss and conformal intervals.

Shape letters: R rows, T targets, W outputs of a model, K classes of one target.

A model has one output for each target, followed by the other K - 1 of each multiclass target.
A target in `data.log` is learnt as its base-10 logarithm: its mean, scale and radius are in those.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, softmax
from torch import Tensor

from pipeline.tasks import Columns, Outputs, name_probabilities, shortest_floats
from pipeline.tasks.calibration import calibration_rows, conformal_rank, fewest_labels, grouping_of
from preprocess.shards.columns import Array
from preprocess.shards.format import ShardManifest

_LOSSES = {"l1": F.l1_loss, "squared": F.mse_loss}
_LARGEST_EXPONENT = 37.0  # Every power of ten up to this is finite in fp32.
_ROUNDING = 1e-6  # A few roundings of fp32, relative to the number.


class Targets:
    """A view of the part of a task's spec that `specify` writes and `calibrate` completes."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self._spec, targets = spec, spec["targets"]
        self.names = [target["name"] for target in targets]
        self.kinds = {target["name"]: target["kind"] for target in targets}
        self.is_binary = np.array([target["kind"] == "binary" for target in targets])
        self.mean = np.array([target["mean"] for target in targets], np.float32)
        self.scale = np.array([target["scale"] for target in targets], np.float32)
        # A binary target's output is added to the logit of its positive rate in training.
        rate = self.mean.clip(1e-4, 1 - 1e-4)
        self._prior = np.log(rate / (1 - rate))
        self.classes = {i: t["classes"] for i, t in enumerate(targets) if "classes" in t}
        self.width, self._other_classes = len(targets), {}
        for index, classes in self.classes.items():
            self._other_classes[index] = slice(self.width, self.width + len(classes) - 1)
            self.width += len(classes) - 1
        self.is_regression = np.array([target["kind"] == "regression" for target in targets])
        self.has_bounds = [target.get("has_bounds", False) for target in targets]
        self.is_log = np.array([target.get("log", False) for target in targets])
        self._halves: dict[bytes, Array] = {}

    @staticmethod
    def specify(manifest: ShardManifest, loss: str, coverage: float) -> dict[str, Any]:
        keys = ("kinds", "classes", "measurements")
        kinds, classes, measurements = (manifest.description.get(key, {}) for key in keys)
        targets = [
            {"name": n, "kind": kinds.get(n, "regression"), "mean": m.mean, "scale": m.std or 1.0}
            | classes.get(n, {})
            | measurements.get(n, {})
            for n, m in manifest.statistics.items()
        ]
        spec = {"targets": targets, "loss": loss, "coverage": coverage}
        if manifest.description["source"] == "pcqm4m":
            spec["validation_must_choose"] = True
        return spec | {"calibration_groups": grouping_of(manifest)}

    def to_learnt(self, values: Array) -> Array:
        """[R, T] in the user's units -> on the scale that is learnt."""
        if not self.is_log.any():
            return values
        return np.where(self.is_log, np.log10(values.clip(10**-_LARGEST_EXPONENT)), values)

    def to_units(self, values: Array) -> Array:
        """The inverse of `to_learnt`."""
        if not self.is_log.any():
            return values
        powers = 10 ** values.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        return np.where(self.is_log, powers, values)

    def encode(self, labels: Array) -> tuple[Array, Array]:
        """[R, T] -> the labels for `loss`, and [T] the prior logits of the binary targets."""
        learnt = self.to_learnt(labels)
        scaled = np.where(self.is_regression, (learnt - self.mean) / self.scale, labels)
        return scaled, np.where(self.is_binary, self._prior, np.float32("nan"))

    def loss(
        self, output: Tensor, labels: Tensor, priors: Tensor, sides: Tensor | None = None
    ) -> Tensor:
        """A sum over the labels that are not NaN. Where `sides` [R, T] is 1 or -1, the label is a
        bound, and an output above or below it costs nothing."""
        whole, known = output.float(), labels.nan_to_num()
        output = whole[:, : len(self.names)]
        if sides is not None:
            output = torch.where(sides * (output - known) > 0, known, output)
        terms = _LOSSES[self._spec["loss"]](output, known, reduction="none")
        if self.is_binary.any():
            logits = output + priors.nan_to_num()
            entropy = F.binary_cross_entropy_with_logits(logits, known, reduction="none")
            terms = torch.where(priors.isnan(), terms, entropy)
        if self.classes:
            each = [*terms.unbind(1)]
            for index in self.classes:
                chosen = known[:, index].long()
                each[index] = F.cross_entropy(self.logits(whole, index), chosen, reduction="none")
            terms = torch.stack(each, 1)
        return (terms * ~labels.isnan()).sum()

    def logits(self, output: Tensor, index: int) -> Tensor:
        """[R, W] -> [R, K]"""
        return torch.cat([output[:, index, None], output[:, self._other_classes[index]]], 1)

    def class_priors(self, index: int) -> Array:
        """[K] the frequencies of the classes in training."""
        ones = self.mean[index]
        counts = np.array(self._spec["targets"][index].get("counts", [1 - ones, ones]))
        return counts / counts.sum()

    def centred(self, labels: Array) -> Array:
        """[R, T] -> [R, W] labels as model inputs, laid out as the outputs are, with mean zero."""
        vectors = np.zeros((len(labels), self.width), np.float32)
        vectors[:, : len(self.names)] = (labels - self.mean) / self.scale
        for index, others in self._other_classes.items():
            own, priors = labels[:, index, None], self.class_priors(index)
            is_class = np.where(np.isnan(own), 0, (own == np.arange(len(priors))) - priors)
            vectors[:, index], vectors[:, others] = is_class[:, 0], is_class[:, 1:]
        return np.nan_to_num(vectors)

    def decode(self, output: Tensor) -> Outputs:
        """`prediction` [R, T] is a value in the label's units, the probability of class 1, or the
        index of the likeliest class. `lower` and `upper` [R, T] are the conformal interval, or NaN.
        `probabilities_INDEX` [R, K] belongs to the multiclass target with that index."""
        output = output.float().cpu()
        raw, probabilities = output[:, : len(self.names)].numpy(), {}
        values = np.where(self.is_binary, expit(raw + self._prior), raw * self.scale + self.mean)
        for index in self.classes:
            each = softmax(self.logits(output, index).numpy(), 1)
            probabilities[f"probabilities_{index}"] = each
            values[:, index] = each.argmax(1) + 0 * each.sum(1)  # argmax alone would hide a NaN.
        radii = np.array([t.get("radius", math.nan) for t in self._spec["targets"]], np.float32)
        learnt = {"prediction": values, "lower": values - radii, "upper": values + radii}
        return {key: self.to_units(numbers) for key, numbers in learnt.items()} | probabilities

    @property
    def reserves_rows(self) -> bool:
        """Whether intervals get rows of their own. In a run that 0.1.0 began, they do not."""
        return "calibration_groups" in self._spec

    @property
    def must_choose(self) -> bool:
        """Whether validation chooses however few rows it has: a search ranks its trials by it, and
        PCQM4M's protocol picks the epoch by it."""
        return self._spec.get("validation_must_choose", False)

    @property
    def fewest_labels(self) -> int:
        return fewest_labels(self._spec["coverage"])

    def calibration_rows(self, validation: Outputs) -> Array:
        """[R] The rows that must choose nothing."""
        if (key := validation["row"].tobytes()) not in self._halves:
            grouping = self._spec["calibration_groups"]
            self._halves[key] = calibration_rows(
                validation, grouping, self.is_regression, self.fewest_labels, self.must_choose
            )
        return self._halves[key]

    def calibrate(self, validation: Outputs) -> None:
        """Split conformal prediction: an interval's radius is a quantile of the errors of the
        `calibration_rows`. A bound has no known error, so the coverage holds for exact labels."""
        rows = self.calibration_rows(validation) if self.reserves_rows else slice(None)
        predictions, labels = (
            self.to_learnt(validation[key][rows].astype(float)) for key in ("prediction", "label")
        )
        errors = np.abs(predictions - labels)
        # `decode` works in fp32, and must still cover the row whose error is the radius.
        errors += _ROUNDING * (errors + self.is_log * (1 + np.abs(labels)))
        for target, its_errors in zip(self._spec["targets"], errors.T, strict=True):
            known = np.sort(its_errors[~np.isnan(its_errors)])
            rank = conformal_rank(len(known), self._spec["coverage"])
            if target["kind"] == "regression" and rank <= len(known):
                target["radius"] = float(known[rank - 1])

    def uncalibrated(self) -> list[str]:
        numeric = [target for target in self._spec["targets"] if target["kind"] == "regression"]
        return [target["name"] for target in numeric if "radius" not in target]

    @property
    def columns(self) -> dict[str, tuple[str, int]]:
        """Each output column -> the key in `decode`'s result, and the target's index."""
        suffixes = [f"_{name}" * (len(self.names) > 1) for name in self.names]
        return {
            key + suffixes[index]: (key, index)
            for index, target in enumerate(self._spec["targets"])
            for key in ["prediction", *["lower", "upper"] * ("radius" in target)]
        }

    @property
    def column_types(self) -> dict[str, type]:
        types = {name: str if i in self.classes else float for name, (_, i) in self.columns.items()}
        return types | dict.fromkeys(self.probability_names, float)

    def cells(self, index: int, values: Array) -> list[Any]:
        """[R] One target's labels or predictions for a table, with classes by their names."""
        if names := self.classes.get(index):
            return [None if np.isnan(value) else names[int(value)] for value in values]
        return shortest_floats(values)

    def output_cells(self, decoded: Outputs) -> Columns:
        """`decode`'s result -> the cells of each column in `column_types`."""
        cells = {name: self.cells(i, decoded[key][:, i]) for name, (key, i) in self.columns.items()}
        return cells | {name: shortest_floats(p) for name, p in self.probabilities(decoded).items()}

    @cached_property
    def probability_columns(self) -> dict[str, dict[str, str]]:
        """Each prediction column of classes -> the column of each class's probability."""
        return name_probabilities(
            {
                column: self.classes.get(index, ["0", "1"])
                for column, (_, index) in self.columns.items()
                if not self.is_regression[index]
            }
        )

    @property
    def probability_names(self) -> list[str]:
        return [name for names in self.probability_columns.values() for name in names.values()]

    def probabilities(self, decoded: Outputs) -> dict[str, Array]:
        """`decode`'s result -> [R] for each of the `probability_names`."""
        each: list[Array] = []
        for index in np.flatnonzero(~self.is_regression).tolist():
            if index in self.classes:
                each.extend(decoded[f"probabilities_{index}"].T)
            else:
                each += [1 - decoded["prediction"][:, index], decoded["prediction"][:, index]]
        return dict(zip(self.probability_names, each, strict=True))

    @property
    def decoded_keys(self) -> list[str]:
        return ["prediction", "lower", "upper", *(f"probabilities_{i}" for i in self.classes)]
