"""A model's architecture, as a job names it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from preprocess.common.user_code import is_user_class
from preprocess.settings import Options, Settings, one_of

KINDS = ["encoder", "composition", "incidence", "lean", "mlp", "laplacian"]
WITHOUT_ATTENTION = ("composition", "incidence")
_READ_BY_INCIDENCE = {"scaling", "input_dropout", "scoring_dropout"}


class HyperedgeSettings(Settings):
    scaling: Literal["row", "column"] = "row"
    input_dropout: float = Field(default=0.5, ge=0, lt=1)
    hide_batch: bool = True
    evidence: bool = True
    identity_path: bool = True  # residual connections
    scoring_layers: int = Field(default=2, ge=1, le=64)
    scoring_dropout: float = Field(default=0.0, ge=0, lt=1)
    reconstruction: float = Field(default=0.0, ge=0)


class PairSettings(Settings):
    identity_path: bool = True  # residual connections
    scoring_layers: int = Field(default=1, ge=0, le=64)
    scoring_width: int = Field(default=256, ge=1, le=16384)
    soft_f1: float = Field(default=0.0, ge=0)


class TargetSettings(Settings):
    loss: Literal["l1", "squared"] = "l1"
    coverage: float = Field(default=0.9, gt=0, lt=1)


class MoleculeSettings(TargetSettings):
    head_width: int = Field(default=256, ge=1, le=16384)


class GraphSettings(TargetSettings):
    order: int = Field(default=3, ge=2, le=3)
    triple_layers: int = Field(default=1, ge=1, le=256)
    label_inputs: bool = True
    label_hops: int = Field(default=4, ge=1, le=64)
    hidden_share: float = Field(default=0.2, gt=0, lt=1)
    select_by_mae: bool = False


# What a fine-tuned model takes from its parent.
ENCODER_KEYS = [
    "kind",
    "options",
    "attention",
    "layers",
    "width",
    "mlp_width",
    "attention_width",
    "heads",
    "readout_width",
    "readout_heads",
    "eigenvectors",
    "pair_width",
    "hops",
    "max_paths",
    "members",
]


class ModelSettings(Settings):
    init: str | None = Field(default=None, min_length=1)
    freeze: bool = False
    kind: Annotated[str, one_of(*KINDS)] = "encoder"
    options: Options = Field(default_factory=dict)
    attention: Literal["kernel", "softmax"] = "kernel"
    layers: int = Field(default=8, ge=0, le=256)
    width: int = Field(default=256, ge=1, le=16384)
    mlp_width: int | None = Field(default=None, ge=1, le=65536)
    attention_width: int = Field(default=32, ge=1, le=16384)
    heads: int = Field(default=4, ge=1)
    readout_width: int = Field(default=128, ge=1, le=16384)
    readout_heads: int = Field(default=8, ge=1)
    eigenvectors: int = Field(default=8, ge=1, le=256)
    pair_width: int = Field(default=16, ge=1, le=16384)
    hops: int = Field(default=2, ge=1, le=64)
    max_paths: int = Field(default=512, ge=1, le=2**20)  # of one node
    members: int = Field(default=1, ge=1, le=64)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    molecules: MoleculeSettings = MoleculeSettings()
    graphs: GraphSettings = GraphSettings()
    hyperedges: HyperedgeSettings = HyperedgeSettings()
    pairs: PairSettings = PairSettings()

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        for width, heads in [("attention_width", "heads"), ("readout_width", "readout_heads")]:
            if getattr(self, width) % getattr(self, heads):
                raise ValueError(f"model.{width} must be a multiple of model.{heads}")
        return self

    @model_validator(mode="after")
    def _check_lean(self) -> Self:
        if self.kind == "lean" and (self.attention != "kernel" or not self.layers):
            raise ValueError(
                "model.kind=lean needs kernel attention and at least one layer; "
                "model.kind=encoder needs neither"
            )
        if self.kind == "lean" and self.width % self.heads:
            raise ValueError("model.width must be a multiple of model.heads")
        return self

    @model_validator(mode="after")
    def _check_without_attention(self) -> Self:
        if self.kind == "composition" and (self.attention != "kernel" or not self.layers):
            raise ValueError(
                "model.kind=composition has no attention, and needs at least one layer; "
                "model.kind=encoder takes these settings"
            )
        unread = self.hyperedges.model_dump(exclude=_READ_BY_INCIDENCE, exclude_defaults=True)
        keys = ["attention"] * (self.attention != "kernel") + [f"hyperedges.{k}" for k in unread]
        if self.kind == "incidence" and keys:
            raise ValueError(
                f"model.{keys[0]} is not for model.kind=incidence; set model.kind=encoder"
            )
        return self

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options and not is_user_class(self.kind):
            raise ValueError("model.options are for a model.kind of your own")
        return self

    @model_validator(mode="after")
    def _check_freeze(self) -> Self:
        if self.freeze and not self.init:
            raise ValueError("model.freeze needs a trained model in model.init")
        return self
