"""What to read and how to featurise it. Imports nothing slow, so a mistake is answered at once."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

SOURCES = {
    "hypergraph": "preprocess.sources.hypergraph:HypergraphSource",
    "nci": "preprocess.sources.nci:Nci",
    "pcqm4m": "preprocess.sources.pcqm4m:Pcqm4m",
}
_MOLECULE_KEYS = {"download", "targets", "featuriser"}
_HYPERGRAPH_KEYS = {"nodes", "header", "columns", "split", "valid_share", "test_share", "seed"}


class Settings(BaseModel):
    """Fingerprints leave defaults out, so that a new key renames nothing. Never change one."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class FeaturiserSettings(Settings):
    hydrogens: bool = False
    stereo: bool = True


class DataSettings(Settings):
    source: Literal[*SOURCES] = "pcqm4m"  # type: ignore[valid-type]
    path: str | None = None
    download: Literal["v1", "v2"] | None = None
    targets: list[str] | None = Field(default=None, min_length=1)
    max_rows: int | None = Field(default=None, ge=1)
    shard_rows: int = Field(default=32768, ge=1, le=2**20)
    featuriser: FeaturiserSettings = FeaturiserSettings()
    nodes: str | None = None
    header: bool | None = None
    columns: list[str] | None = Field(default=None, min_length=2)
    split: Literal["auto", "random", "time"] = "auto"
    valid_share: float = Field(default=0.1, gt=0, lt=1)
    test_share: float = Field(default=0.2, ge=0, lt=1)
    seed: int = Field(default=0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _source_reads_its_keys(self) -> Self:
        unread = _MOLECULE_KEYS if self.source == "hypergraph" else _HYPERGRAPH_KEYS
        if given := self.model_dump(include=unread, exclude_defaults=True):
            raise ValueError(f"the source {self.source} has no use for data.{min(given)}")
        return self
