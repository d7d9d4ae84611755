"""Turns a source into a folder of shards with Ray Data, skipping shards that already exist."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from preprocess.common.errors import UserError
from preprocess.common.release import release, require_release, this_host, unshared_storage_error
from preprocess.common.storage import Location, checksum, fingerprint
from preprocess.common.user_code import UserCode, is_user_class
from preprocess.settings import DataSettings
from preprocess.shards.columns import Array, count_items, rows_of
from preprocess.shards.format import (
    FORMAT_VERSION,
    MANIFEST,
    RECEIPTS,
    Moments,
    Shard,
    ShardManifest,
    encode_shard,
    is_split,
)
from preprocess.shards.stages import Runner, Stages
from preprocess.shards.store import FolderStore
from preprocess.sources import Converted, Source, StagedSource, checks

PENDING, STAGES = "pending", "stages"


class DryRun(NamedTuple):
    manifest: ShardManifest  # as a build would write it, but for the files
    skipped: int  # the rows that were counted and not converted
    first_shard: pa.Table  # of the training split


class ShardBuild:
    """The driver calls `stage` and `finish`. Between them, its executor writes the shards. If the
    source has `staged_bytes`, they are called inside `staging`."""

    def __init__(self, source: Source, storage: Location, code: UserCode | None = None) -> None:
        self.source, self._code = source, code if is_user_class(source.settings.source) else None
        self.description = {
            "dataset": source.settings.source,
            "source": source.settings.source,
            "max_rows": source.settings.max_rows,
            "shard_rows": source.settings.shard_rows,
            "targets": checks.checked_targets(source),
            **({"fold": [*source.settings.fold]} if source.settings.fold else {}),
            **checks.checked_json(source, "describe"),
            **({"code": self._code.checksum} if self._code else {}),
        }
        if is_user_class(source.settings.source):
            self.description |= _undescribed_settings(source.settings, self.description)
        self.fingerprint = fingerprint([FORMAT_VERSION, self.description])
        self.folder = storage / "shards" / self.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the source separately, since a user's code must be imported before it loads."""
        return vars(self) | {"source": pickle.dumps(self.source)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_code"]:
            state["_code"].trust()
        vars(self).update(state, source=pickle.loads(state["source"]))

    def manifest(self) -> ShardManifest | None:
        return ShardManifest.read(self.folder) if (self.folder / MANIFEST).is_file() else None

    @property
    def staged_bytes(self) -> int | None:
        return self.source.staged_bytes if isinstance(self.source, StagedSource) else None

    @contextmanager
    def staging(
        self,
        runner_for: Callable[[FolderStore], Runner],
        cache: Location,
        say: Callable[[str], None],
    ) -> Iterator[None]:
        """Runs the source's stages. Their tables stay in storage until the block has succeeded."""
        assert isinstance(self.source, StagedSource)
        store = FolderStore(self.folder / STAGES, cache / f"{self.fingerprint}-{STAGES}")
        store.open()
        self.source.run_stages(Stages(store, runner := runner_for(store), say))
        yield
        store.close()
        if not store.folder.is_local:
            runner.on_each_host(store.cache.delete)

    def stage(self) -> dict[str, int]:
        """Writes the source's rows for each missing shard to storage, where any host can read them
        and the driver need not hold them. Returns each shard's file name and number of rows."""
        count: Counter[str] = Counter()
        rows = {}
        (self.folder / PENDING).delete()
        for split, piece in checks.checked_pieces(self.source):
            file = f"{split}-{count[split]:05d}.arrow"
            count[split] += 1
            rows[file] = len(piece)
            # An earlier release may have cut a table otherwise.
            if not (shard := self._receipt(file)) or not (
                is_split(split) or shard.rows == len(piece)
            ):
                (self.folder / PENDING / file).write(encode_shard(piece))
        return rows

    def pending(self) -> dict[str, int]:
        """The staged files, with their sizes in bytes."""
        return {file: size or 0 for file, size in sorted((self.folder / PENDING).sizes().items())}

    def write_shards_on_ray(self) -> Iterator[tuple[str, str]]:
        """Needs a running Ray. Yields each shard's file, and the cluster node that wrote it."""
        import ray.data

        if not (pending := [*self.pending()]):
            return
        # One task is one shard, so the bytes do not depend on how Ray schedules them.
        tasks = ray.data.from_items(pending, override_num_blocks=len(pending)).map(
            _convert_in_task,  # type: ignore[arg-type]
            fn_args=(self, release()),
        )
        for batch in tasks.iter_batches(batch_size=None, prefetch_batches=0):
            if error := next(filter(None, batch["error"]), None):
                raise UserError(error)
            yield from zip(batch["file"], batch["host"], strict=True)

    def write_shard(self, file: str) -> None:
        staged = self.folder / PENDING / file
        if not staged.is_file():
            raise unshared_storage_error(self.folder)
        split, piece = file.rpartition("-")[0], pa.ipc.open_file(staged.read()).read_all()
        converted = checks.checked_convert(self.source, split, piece)
        data = encode_shard(converted.table)
        shard = _record(file, split, converted, self.source.targets, data)
        (self.folder / file).write(data)
        self._receipt_file(file).write_json(shard.model_dump())

    def finish(self, files: Iterable[str]) -> ShardManifest:
        shards = [Shard.model_validate(self._receipt_file(file).read_json()) for file in files]
        manifest = self._manifest_of(shards)
        (self.folder / PENDING).delete()
        (self.folder / MANIFEST).write_json(manifest.model_dump())
        return manifest

    def dry_run(self) -> DryRun:
        """Converts the source's rows, up to its `checked_rows`, and writes nothing."""
        source, shards, skipped, first = self.source, [], 0, pa.table({})
        taken: Counter[str] = Counter()
        if isinstance(source, StagedSource):
            source.keep_sample()
        for split, piece in checks.checked_pieces(source):
            room = len(piece) if source.checked_rows is None else source.checked_rows - taken[split]
            sample, rest = piece[:room], piece[room:]
            taken[split] += len(sample)
            if len(sample) or not len(rest):
                converted = checks.checked_convert(source, split, sample)
                shards.append(_record("", split, converted, source.targets))
                if split == "train" and not len(first):
                    first = converted.table
            if len(rest):
                shards.append(_record("", split, Converted(rest), source.targets))
                skipped += len(rest)
        return DryRun(self._manifest_of(shards), skipped, first)

    def _manifest_of(self, shards: list[Shard]) -> ShardManifest:
        training = [shard.labels for shard in shards if shard.split == "train" and shard.labels]
        findings = self.source.findings() if isinstance(self.source, StagedSource) else {}
        return ShardManifest(
            fingerprint=self.fingerprint,
            description=self.description | findings,
            statistics={
                target: Moments.merge([labels[target] for labels in training])
                for target in self.source.targets
            },
            shards=shards,
            summary=checks.checked_json(self.source, "summary"),
        )

    def _receipt(self, file: str) -> Shard | None:
        """The record of a shard that an earlier run wrote, if that shard is still intact."""
        try:
            shard = Shard.model_validate(self._receipt_file(file).read_json())
        except (FileNotFoundError, UserError):
            return None
        return shard if (self.folder / file).has_checksum(shard.sha256) else None

    def _receipt_file(self, file: str) -> Location:
        return self.folder / RECEIPTS / f"{file}.json"


def _undescribed_settings(settings: DataSettings, description: dict[str, Any]) -> dict[str, str]:
    """A user's `describe` may forget a setting that its source reads, such as `data.options`.
    Only their hash is kept, since an option may be a password."""
    given = settings.without_paths()
    if description.get("settings") == given or given.keys() <= {"source", "max_rows", "shard_rows"}:
        return {}
    return {"settings_hash": fingerprint(given)}


def _record(
    file: str, split: str, converted: Converted, targets: list[str], data: bytes = b""
) -> Shard:
    table = converted.table

    def of_targets(column: str, measure: Callable[[Array], Any]) -> dict[str, Any]:
        if not targets or column not in table.column_names:
            return {}
        return dict(zip(targets, map(measure, rows_of(table[column]).T), strict=False))

    return Shard(
        file=file,
        split=split,
        rows=len(table),
        bytes=len(data),
        sha256=checksum(data),
        labels=of_targets("targets", Moments.of),
        bounds=of_targets("sides", np.count_nonzero) if "bounds" in table.column_names else {},
        rejected=converted.rejected,
        excused=converted.excused,
        nodes=count_items(table, "nodes"),
        hyperedges=count_items(table, "hyperedges") if is_split(split) else None,
    )


def _convert_in_task(task: dict[str, str], build: ShardBuild, sender: str) -> dict[str, str]:
    import ray

    outcome = {"file": task["item"], "host": ray.get_runtime_context().get_node_id(), "error": ""}
    try:
        require_release(sender, this_host())
        build.write_shard(task["item"])
    except (UserError, OSError) as error:  # Ray Data would bury the message in tracebacks.
        outcome["error"] = str(error)
    return outcome
