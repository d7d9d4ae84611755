"""Turns a source into a folder of shards with Ray Data, doing only what is not there yet."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from preprocess.errors import UserError
from preprocess.graphs import column_matrix
from preprocess.shards import FORMAT_VERSION, MANIFEST, Manifest, Moments, Shard, encode_shard
from preprocess.sources import Source
from preprocess.storage import Location, checksum, fingerprint


class ShardBuild:
    def __init__(self, source: Source, storage: Location) -> None:
        self.source = source
        self.description = {
            "source": source.settings.source,
            "max_rows": source.settings.max_rows,
            "shard_rows": source.settings.shard_rows,
            "targets": source.targets,
            **source.describe(),
        }
        self.fingerprint = fingerprint([FORMAT_VERSION, self.description])
        self.folder = storage / "shards" / self.fingerprint

    def finished(self) -> Manifest | None:
        """The manifest, if every shard that it lists is whole."""
        if not (self.folder / MANIFEST).is_file():
            return None
        manifest = Manifest.read(self.folder)
        return None if manifest.damaged(self.folder) else manifest

    def pieces(self) -> dict[str, pa.Table]:
        """File name -> the source's rows for that shard."""
        count: Counter[str] = Counter()
        pieces = {}
        for split, piece in self.source.pieces():
            pieces[f"{split}-{count[split]:05d}.arrow"] = piece
            count[split] += 1
        return pieces

    def run(self, pieces: dict[str, pa.Table], on_rows: Callable[[int], Any]) -> Manifest:
        """Needs a running Ray. `on_rows` hears how many source rows each finished shard had."""
        shards = {file: shard for file in pieces if (shard := self._receipt(file))}
        on_rows(sum(len(pieces[file]) for file in shards))
        for shard in self._write({f: piece for f, piece in pieces.items() if f not in shards}):
            shards[shard.file] = shard
            on_rows(len(pieces[shard.file]))
        training = [shards[file] for file in pieces if shards[file].split == "train"]
        manifest = Manifest(
            fingerprint=self.fingerprint,
            description=self.description,
            statistics={
                target: Moments.merge([shard.labels[target] for shard in training])
                for target in self.source.targets
            },
            shards=[shards[file] for file in pieces],
        )
        (self.folder / MANIFEST).write_json(manifest.model_dump())
        return manifest

    def _receipt(self, file: str) -> Shard | None:
        """The record of a shard that an earlier run wrote, if that shard is still whole."""
        try:
            shard = Shard.model_validate(_receipt_file(self.folder, file).read_json())
        except (FileNotFoundError, UserError):
            return None
        return shard if (self.folder / file).has_checksum(shard.sha256) else None

    def _write(self, pieces: dict[str, pa.Table]) -> Iterator[Shard]:
        import ray.data  # Two seconds that a run with nothing to do need not wait.

        if not pieces:
            return
        # One block is one shard, so the bytes do not depend on how Ray schedules the blocks.
        blocks = [
            piece.append_column("file", pa.repeat(file, len(piece)))
            for file, piece in pieces.items()
        ]
        receipts = ray.data.from_arrow(blocks).map_batches(
            _write_block,  # type: ignore[arg-type]
            fn_args=(self.source, self.folder),
            batch_size=None,
            batch_format="pyarrow",
        )
        for batch in receipts.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(Shard.model_validate_json, batch["shard"])


def write_shard(source: Source, folder: Location, file: str, piece: pa.Table) -> Shard:
    converted = source.convert(piece)
    data = encode_shard(converted.table)
    labels: Any = column_matrix(converted.table["targets"]).T if source.targets else []
    shard = Shard(
        file=file,
        split=file.rpartition("-")[0],
        rows=len(converted.table),
        bytes=len(data),
        sha256=checksum(data),
        labels=dict(zip(source.targets, map(Moments.of, labels), strict=True)),
        rejected=converted.rejected,
        excused=converted.excused,
    )
    (folder / file).write(data)
    _receipt_file(folder, file).write_json(shard.model_dump())
    return shard


def _write_block(block: pa.Table, source: Source, folder: Location) -> pa.Table:
    shard = write_shard(source, folder, block["file"][0].as_py(), block.drop_columns("file"))
    return pa.table({"shard": [shard.model_dump_json()]})


def _receipt_file(folder: Location, file: str) -> Location:
    return folder / "receipts" / f"{file}.json"
