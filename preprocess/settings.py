"""What to read and how to featurise it. Imports nothing slow, so a mistake is answered at once."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

SOURCES = {
    "nci": "preprocess.sources.nci:Nci",
    "pcqm4m": "preprocess.sources.pcqm4m:Pcqm4m",
}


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
