"""The output directory of `score`: validation, resuming and publishing. Other files are never deleted."""

import os
import re
from dataclasses import dataclass
from typing import Any

import orjson

from ray_persona.errors import InputError
from ray_persona.profiles.run import (
    DERIVED_DIRECTORY,
    RECORD_FILE,
    RUN_FORMAT_VERSION,
    TABLE_NAMES,
    FinishedRun,
    format_part_name,
    is_derived,
    parse_run_id,
)
from ray_persona.storage.files import map_in_threads, read_json, write_json
from ray_persona.storage.location import Location
from ray_persona.storage.lock import LOCK_FILE, reject_file

OUTPUT_FLAG = "-o"
WORK_DIRECTORY = ".ray-persona"
_PARTIAL_FILE = re.compile(r"\.(.+)\.[0-9a-f]{32}\.partial")  # left by a killed `Location.open_atomic`
_IGNORED_NAMES = {WORK_DIRECTORY, LOCK_FILE, ".DS_Store", ".gitignore", ".gitkeep"}


@dataclass(frozen=True)
class OutputDirectory:
    """The files of one run, which goes through `begin_run`, `commit` and `publish`.

    .ray-persona/started.json       the identity of the unfinished run
    .ray-persona/RUN_ID/scratch/    intermediate files
    .ray-persona/RUN_ID/staged/     the new tables, while an earlier result is still published
    .ray-persona/RUN_ID/run.json    the record, between `commit` and `publish`
    """

    directory: Location
    run_id: str
    identity: dict[str, str]  # one digest each of the models, the options, the input and any metadata

    @property
    def scratch(self) -> Location:
        """Return the scratch directory. It contains text, so it is deleted before `run.json` appears."""
        return self._work_directory / self.run_id / "scratch"

    @property
    def _work_directory(self) -> Location:
        return self.directory / WORK_DIRECTORY

    @property
    def _staging_directory(self) -> Location:
        return self._work_directory / self.run_id / "staged"

    @property
    def _state_file(self) -> Location:
        return self._work_directory / "started.json"

    @property
    def _committed_record_file(self) -> Location:
        return self._work_directory / self.run_id / RECORD_FILE

    def get_table_root(self) -> Location:
        """Return the parent of this run's tables: the staging directory if it replaces a finished run."""
        return self._staging_directory if read_json(self._state_file)["staged"] else self.directory

    def get_part_file(self, table: str, *indices: int) -> Location:
        """Return the location of one of this run's Parquet files."""
        return self.get_table_root() / table / format_part_name(self.run_id, *indices)

    def find_finished_record(self, *, overwrite: bool) -> dict[str, Any] | None:
        """Return this run's record if it is published. Raise InputError if the run may not write here."""
        reject_file(self.directory, OUTPUT_FLAG)
        if (self.directory / RECORD_FILE).exists():
            run = FinishedRun.open(self.directory)
            if run.record["identity"] == self.identity:
                is_upgraded = overwrite and run.record["format_version"] < RUN_FORMAT_VERSION
                return run.record if not is_upgraded and _verify_files(run, overwrite) else None
            existing_run, status = run.record, "a finished"
        elif self._state_file.exists():
            existing_run, status = read_json(self._state_file), "an unfinished"
        else:
            existing_run, status = {"id": self._infer_existing_run_id(), "identity": {}}, "an unfinished"
        if existing_run["id"] != self.run_id and existing_run["identity"] != self.identity and not overwrite:
            identity = existing_run["identity"] or self.identity
            differences = (
                key for key in identity | self.identity if self.identity.get(key) != identity.get(key)
            )
            raise InputError(
                f"{self.directory} holds {status} run with different {next(differences, 'settings')}. "
                f"Add --overwrite to replace it, or give {OUTPUT_FLAG} another directory."
            )
        return None

    def begin_run(self) -> None:
        """Resume this run if it was started before. Otherwise delete any other unfinished run."""
        if self._state_file.exists():
            state = read_json(self._state_file)
            if state["identity"] == self.identity:
                if state["id"] != self.run_id:
                    self._migrate_unfinished_run(state)
                return
        if self.directory.is_local:
            os.makedirs(self._work_directory.path, 0o700, exist_ok=True)
        # The state file identifies the directory as an output, so it is replaced and never deleted.
        for name in _list_names(self._work_directory) - {self._state_file.name}:
            (self._work_directory / name).delete()
        is_staged = (self.directory / RECORD_FILE).exists()
        if not is_staged:
            self._delete_results()
        write_json(self._state_file, {"id": self.run_id, "identity": self.identity, "staged": is_staged})

    def get_migrated_run(self) -> tuple[Location, dict[str, Any]] | None:
        """Return the table root and partial record of the run that `begin_run` migrated, if any."""
        state = read_json(self._state_file)
        if not (record := state.get("migrated")):
            return None
        return self._work_directory / record["id"] / "staged" if state["staged"] else self.directory, record

    def abort_run(self) -> None:
        """Delete everything that this unfinished run has written."""
        if self.get_table_root() == self.directory:
            self._delete_results()
        self._work_directory.delete()

    def commit(self, record: dict[str, Any]) -> None:
        """Store the complete run's `record`. After this, a resumed run only publishes."""
        content = orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
        self._committed_record_file.write_bytes(content)

    def is_committed(self) -> bool:
        """Return whether only `publish` remains."""
        return self._committed_record_file.exists()

    def publish(self) -> dict[str, Any]:
        """Replace any earlier result with the committed run, and return its record.

        Every step is idempotent, and `run.json` is absent while the directory holds files of both runs.
        """
        content = self._committed_record_file.read_bytes()
        record = orjson.loads(content)
        self.scratch.delete()
        (self.directory / RECORD_FILE).delete()
        staged_files = list(filter(parse_run_id, self._staging_directory.list_files(recursive=True)))
        # A damaged result has this run's id but may have other shards. Its files can be told from the new
        # ones only while all of those are still staged.
        is_fully_staged = len(staged_files) == sum(record["files"].values())
        self._delete_results(except_run_id=None if is_fully_staged else self.run_id)
        list(map_in_threads(self._publish_file, staged_files))
        (self.directory / RECORD_FILE).write_bytes(content)
        self._work_directory.delete()
        return record

    def has_work_files(self) -> bool:
        """Return whether the work directory or the lock file exists."""
        return self._work_directory.exists() or (self.directory / LOCK_FILE).exists()

    def delete_work_files(self) -> None:
        """Delete the work directory of a run that was killed after publishing, but not another run's."""
        if not self._state_file.exists() or read_json(self._state_file)["identity"] == self.identity:
            self._work_directory.delete()

    def list_other_files(self) -> list[str]:
        """List the relative paths of the files that are not part of the published run."""
        paths = {
            file.path.removeprefix(f"{self.directory.path}/")
            for file in self.directory.list_files(recursive=True)
            if not parse_run_id(file)
        }
        known_names = {RECORD_FILE, DERIVED_DIRECTORY, *_IGNORED_NAMES}
        return sorted(
            path
            for path in paths
            if path.split("/")[0] not in known_names and not is_derived(self.directory, path)
        )

    def _infer_existing_run_id(self) -> str:
        """Return the id of another run whose `run.json` was deleted, or else this run's id."""
        run_ids = set()
        for name in sorted(_list_names(self.directory) - _IGNORED_NAMES):
            if _PARTIAL_FILE.fullmatch(name):
                continue
            entry = self.directory / name
            if name in TABLE_NAMES and entry.is_directory():
                run_ids |= {parse_run_id(entry / part) for part in _list_names(entry) if part[0] != "."}
            elif name != DERIVED_DIRECTORY and not is_derived(self.directory, name):
                run_ids.add(None)
            if None in run_ids:
                raise InputError(
                    f"{self.directory} holds other files, such as {name}. "
                    f"Give {OUTPUT_FLAG} a new or empty directory."
                )
        return next((str(run_id) for run_id in run_ids if run_id != self.run_id), self.run_id)

    def _migrate_unfinished_run(self, state: dict[str, Any]) -> None:
        """Restart this run from an earlier format version, and record its scored shards for reuse.

        Its times, language filter and sums may differ from this version's; only the model scores are valid.
        """
        scratch = self._work_directory / state["id"] / "scratch"
        record = None
        if (scratch / "plan.json").exists() and (scratch / "precision").exists():
            shards = read_json(scratch / "plan.json")["shards"]
            record = {
                "id": state["id"],
                "precision": (scratch / "precision").read_bytes().decode(),
                "shard_keys": [f"{shard['low']:016x}" for shard in shards],
            }
        write_json(self._state_file, state | {"id": self.run_id, "migrated": record})
        scratch.delete()

    def _publish_file(self, staged_file: Location) -> None:
        staged_file.move_to(self.directory / staged_file.parent.name / staged_file.name)

    def _delete_results(self, except_run_id: str | None = None) -> None:
        """Delete the part files, the unedited reports and exports, and the partial files of killed writes."""
        for digest_file in (self.directory / DERIVED_DIRECTORY).list_files():
            if is_derived(self.directory, digest_file.name):
                (self.directory / digest_file.name).delete()
        (self.directory / DERIVED_DIRECTORY).delete()
        for table in TABLE_NAMES:
            table_directory = self.directory / table
            stale_files = [
                file
                for file in (table_directory.list_files() if table_directory.is_directory() else [])
                if parse_run_id(file) not in (None, except_run_id) or _is_partial_file(file)
            ]
            if stale_files:
                list(map_in_threads(Location.delete, stale_files))
                table_directory.delete_if_empty()
        for file in filter(_is_partial_file, self.directory.list_files()):
            file.delete()


def _verify_files(run: FinishedRun, overwrite: bool) -> bool:
    """Return whether `run` has all its part files. Without `overwrite`, raise InputError if it does not."""
    try:
        for table in run.record["files"]:
            run.list_files(table)
    except InputError:
        if overwrite:
            return False
        raise
    return True


def _is_partial_file(file: Location) -> bool:
    """Return whether `file` is an incomplete write of `score`, or the marker of `require_shared`."""
    match = _PARTIAL_FILE.fullmatch(file.name)
    return match is not None and (
        match[1] in (RECORD_FILE, "visible") or parse_run_id(file.parent / match[1]) is not None
    )


def _list_names(directory: Location) -> set[str]:
    return {entry.base_name for entry in directory.list_entries()}
