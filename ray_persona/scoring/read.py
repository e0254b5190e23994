"""The read stage: one unit of the input becomes sorted spill files, rejected rows and counts."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ray_persona.corpus.posts import REJECTED_SCHEMA, ReadResult
from ray_persona.errors import InputError
from ray_persona.inference.preprocessing import preprocess_posts
from ray_persona.scoring.job import ScoringJob
from ray_persona.scoring.plan import KeySample, sample_keys
from ray_persona.scoring.sources import PostSource
from ray_persona.scoring.spill import sort_by_key, write_spill
from ray_persona.storage.files import write_json, write_parquet
from ray_persona.text.deduplication import REPEAT, deduplicate_posts

FILTERED = "filtered"
_SPILL_BYTES = 48 << 20


def read_unit(job: ScoringJob, source: PostSource, unit_index: int) -> None:
    """Preprocess and spill one unit of `source`, then write its result file."""
    rejected_counts: Counter[str] = Counter()
    row_count = post_count = unreadable_time_count = 0
    spill_names: list[str] = []
    key_samples: list[KeySample] = []
    posts_per_user = max(
        (config.settings["posts_per_user"] for config in job.configs if config.per_user), default=0
    )
    for batch_index, batch in enumerate(_coalesce_batches(source.read(unit_index))):
        row_count += len(batch.posts) + len(batch.rejected) + batch.filtered
        unreadable_time_count += batch.unreadable_times
        # Deduplicating before the spill keeps many copies of one post from overloading a single shard.
        posts, repeats = reject_repeats(job, _prepare_posts(job, batch.posts))
        rejected = pa.concat_tables([batch.rejected, repeats])
        rejected_counts += write_rejected(job, rejected, unit_index, batch_index)
        rejected_counts += {FILTERED: batch.filtered}
        if len(posts):
            posts = sort_by_key(posts, by_user=job.has_users, separate_repeats=not job.drops_repeats)
            spill_names.append(f"{unit_index}-{batch_index}.arrow")
            write_spill(job.scratch / "spill" / spill_names[-1], posts)
            key_samples += sample_keys(posts, posts_per_user, seed=unit_index << 20 | batch_index)
            post_count += len(posts)
    counts = {
        "rows": row_count,
        "posts": post_count,
        "rejected": rejected_counts,
        "unreadable_times": unreadable_time_count,
    }
    result = {"counts": counts, "spill": spill_names, "marks": key_samples}
    write_json(job.scratch / "read" / str(unit_index), result)


def reject_repeats(job: ScoringJob, posts: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return the deduplicated posts, and the rows of `rejected/` for their repeats."""
    if not job.drops_repeats:
        return posts, REJECTED_SCHEMA.empty_table()
    posts, repeats = deduplicate_posts(posts, list(job.kept_group_columns.values()))
    columns = [repeats["source"], repeats["row"], pa.repeat(REPEAT, len(repeats))]
    return posts, pa.table(columns, schema=REJECTED_SCHEMA)


def write_rejected(job: ScoringJob, rejected: pa.Table, *part_indices: int) -> Counter[str]:
    """Write a part of `rejected/`, and return its row counts by reason."""
    if len(rejected) and job.writes_individual_rows:
        if job.pseudonymizer:  # files are often named after their authors
            rejected = _replace_column(rejected, "source", job.pseudonymizer.hash_values(rejected["source"]))
        write_parquet(job.output.get_part_file("rejected", *part_indices), rejected)
    return count_values(rejected["reason"])


def count_values(values: pa.ChunkedArray) -> Counter[str]:
    """Count the occurrences of each string in `values`."""
    distinct_values, counts = pc.value_counts(values).flatten()
    return Counter(dict(zip(distinct_values.to_pylist(), counts.to_pylist(), strict=True)))


def _prepare_posts(job: ScoringJob, posts: pa.Table) -> pa.Table:
    for name, column in job.kept_group_columns.items():
        if pa.types.is_nested(posts[column].type):
            raise InputError(
                f"--group-by {name}: the column holds lists or objects. Name one with one value per post."
            )
    posts = preprocess_posts(posts, job.configs).drop_columns("text")
    for name in job.kept_output_names:
        if posts[name].type == pa.string():  # CSV represents a missing value as an empty string
            posts = _replace_column(posts, name, pc.if_else(pc.equal(posts[name], ""), None, posts[name]))
    if job.pseudonymizer:
        # Before sorting, because the order of the output would otherwise reveal the original values.
        for name in ("user_id", "text_hash"):
            posts = _replace_column(posts, name, job.pseudonymizer.hash_values(posts[name]))
    return posts


def _replace_column(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)


def _coalesce_batches(batches: Iterable[ReadResult]) -> Iterator[ReadResult]:
    """Concatenate consecutive batches to the size of a spill file."""
    pending: list[ReadResult] = []
    pending_bytes = 0
    for batch in batches:
        pending.append(batch)
        pending_bytes += batch.posts.nbytes + batch.rejected.nbytes
        if pending_bytes >= _SPILL_BYTES:
            yield _concat_batches(pending)
            pending, pending_bytes = [], 0
    if pending:
        yield _concat_batches(pending)


def _concat_batches(batches: list[ReadResult]) -> ReadResult:
    return ReadResult(
        pa.concat_tables(batch.posts for batch in batches).combine_chunks(),
        pa.concat_tables(batch.rejected for batch in batches),
        sum(batch.filtered for batch in batches),
        sum(batch.unreadable_times for batch in batches),
    )
