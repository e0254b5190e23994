"""Lookup of an earlier run's scores. Its shards are ranges of the same keys, so a lookup reads few files."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.errors import InputError
from ray_persona.profiles.run import FinishedRun, format_part_name
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.plan import Shard
from ray_persona.scoring.spill import TEXT_SPAN
from ray_persona.storage.files import read_parquet
from ray_persona.storage.location import Location


@dataclass(frozen=True)
class ScoreCache:
    """The `posts` and `samples` tables of an earlier run."""

    precision: str
    shard_starts: list[int]  # the first key of each of the earlier run's shards
    files: dict[str, list[Location | None]]  # by table and shard
    resumed_shard_count: int = 0  # of a migrated run: the shards whose model scores are kept

    @classmethod
    def from_finished_run(cls, directory: str, job: ScoringJob) -> Self:
        """Open the run in `directory`. Raise InputError if `job` would compute different scores."""
        run = FinishedRun.open(directory)
        run.require_models(job.configs, "--reuse")
        record, options = run.record, run.record["options"]
        conflicts = {
            "holds only groups": options["groups_only"],
            "had another --pseudonymise setting or key": record["key_check"] != job.key_check,
            "had another --no-users setting": options["no_users"] != job.read_options.no_users,
            "has no embeddings": job.options.embeddings and not options["embeddings"],
            "was not scored at fp32": job.options.precision == "fp32" and record["precision"] != "fp32",
        }
        for description, applies in conflicts.items():
            if applies:
                raise InputError(f"--reuse {run.directory}: that run {description}. Remove --reuse.")
        return cls._from_record(record, run.list_files)

    @classmethod
    def from_migrated_run(cls, table_root: Location, record: dict[str, Any]) -> Self:
        """Open the shards that an unfinished run of an earlier format version scored."""
        cache = cls._from_record(record, lambda table: (table_root / table).list_files())
        return replace(cache, resumed_shard_count=sum(file is not None for file in cache.files["posts"]))

    @classmethod
    def _from_record(cls, record: dict[str, Any], list_files: Callable[[str], list[Location]]) -> Self:
        shard_starts = [int(key, 16) for key in record["shard_keys"]]
        part_names = [format_part_name(record["id"], index) for index in range(len(shard_starts))]
        files = {}
        for table in ("posts", "samples"):
            files_by_name = {file.name: file for file in list_files(table)}
            files[table] = [files_by_name.get(name) for name in part_names]
        return cls(record["precision"], shard_starts, files)

    def find_rows(
        self, table: str, shard: Shard, hash_column: str, hashes: pa.Array, columns: Sequence[str]
    ) -> pa.Table | None:
        """Read the rows of `table` in the key range of `shard` whose `hash_column` is one of `hashes`."""
        start = bisect_right(self.shard_starts, shard.low // TEXT_SPAN * TEXT_SPAN) - 1
        end = bisect_right(self.shard_starts, (shard.high - 1) | (TEXT_SPAN - 1))
        matches = []
        for file in filter(None, self.files[table][start:end]):
            rows = read_parquet(file, [hash_column, *columns])
            matches.append(rows.filter(pc.is_in(rows[hash_column], hashes)))
        return pa.concat_tables(matches) if matches else None
