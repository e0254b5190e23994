"""`ScoringJob`: the validated configuration of a run, which every stage receives."""

import hashlib
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import orjson

from ray_persona.corpus.options import ReadOptions
from ray_persona.errors import InputError
from ray_persona.inference.api import read_configs
from ray_persona.models.config import STARTERS, ModelConfig, read_config, resolve_model_source
from ray_persona.profiles.metadata import UserMetadata
from ray_persona.profiles.norms import Norms
from ray_persona.profiles.observations import format_text_set_column
from ray_persona.profiles.pseudonyms import Pseudonymizer
from ray_persona.profiles.run import RESERVED_COLUMNS, RUN_FORMAT_VERSION, FinishedRun, read_norms
from ray_persona.profiles.users import build_user_schema
from ray_persona.scoring.metadata import MetadataLayout, assign_output_names, find_group_columns
from ray_persona.scoring.options import ScoreOptions
from ray_persona.scoring.output import OUTPUT_FLAG, OutputDirectory
from ray_persona.scoring.sources import PostSource
from ray_persona.storage.location import Location

_RESULT_OPTIONS = {"precision", "period", "embeddings", "pseudonymise", "groups_only"}
_IDENTITY_VERSION = 1  # of what the digests cover; equal commands have equal identities in every release


@dataclass(frozen=True, repr=False)
class ScoringJob:
    """The options, models and output directory of one run."""

    output: OutputDirectory
    read_options: ReadOptions
    options: ScoreOptions
    model_sources: list[str]
    configs: list[ModelConfig]
    pseudonymizer: Pseudonymizer | None
    norms: Norms | None  # from --norms
    metadata: MetadataLayout | None
    kept_text_columns: list[str]  # the names in `keep` that refer to the posts' text
    device: str
    writes_input_row: bool
    invocation_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def create(
        cls,
        source: PostSource,
        output_directory: Location,
        read_options: ReadOptions,
        options: ScoreOptions,
        metadata: UserMetadata | None = None,
        *,
        gpu: bool,
    ) -> Self:
        """Validate the options against the models and `source`, and compute the run's identity."""
        model_sources = _resolve_model_sources(options, read_options)
        configs = read_configs(model_sources, options.languages)
        _check_models(configs, read_options, options)
        _check_source(source, options)
        if options.norms and Location.from_path(options.norms) == output_directory:
            raise InputError(
                f"--norms {output_directory} is the output directory, which this run would replace. "
                f"Give {OUTPUT_FLAG} another directory."
            )
        pseudonymizer = Pseudonymizer.from_environment() if options.pseudonymise else None
        norms = read_norms(options.norms, configs) if options.norms else None
        reserved_names = _list_post_columns(configs) | _list_user_columns(configs)
        layout = MetadataLayout.create(metadata, options, reserved_names) if metadata else None

        def compute_digest(*values: Any) -> str:
            content = orjson.dumps(values, option=orjson.OPT_SORT_KEYS)
            if pseudonymizer:
                return pseudonymizer.hash_text(content.decode())[:16]
            return hashlib.sha256(content).hexdigest()[:16]

        norms_run_id = options.norms and FinishedRun.open(options.norms).record["id"]
        identity = {
            "options": compute_digest(
                _IDENTITY_VERSION, read_options.model_dump(), _get_result_options(options), norms_run_id
            ),
            "models": compute_digest([config.fingerprint for config in configs]),
            "input": compute_digest(source.fingerprint),
        }
        if layout:
            identity["metadata"] = compute_digest(layout.digest, layout.row_count)
        return cls(
            output=OutputDirectory(output_directory, compute_digest(identity, RUN_FORMAT_VERSION), identity),
            read_options=read_options,
            options=options,
            model_sources=model_sources,
            configs=configs,
            pseudonymizer=pseudonymizer,
            norms=norms,
            metadata=layout,
            kept_text_columns=source.kept_text_columns,
            device="cuda" if gpu else "cpu",
            # A row index would link a pseudonymised post to its input row.
            writes_input_row=not source.has_post_ids and not options.pseudonymise,
        )

    @property
    def scratch(self) -> Location:
        """Return the directory of the stages' intermediate files."""
        return self.output.scratch

    @property
    def metadata_file(self) -> Location:
        """Return the location of the stored rows of `--metadata`."""
        return self.scratch / "metadata.arrow"

    @property
    def varying_names_file(self) -> Location:
        """Return the location of the list of the kept columns that vary within any user of the corpus."""
        return self.scratch / "varying.json"

    @property
    def per_post_configs(self) -> list[ModelConfig]:
        """Return the configs of the models that score single posts."""
        return [config for config in self.configs if not config.per_user]

    @property
    def has_users(self) -> bool:
        """Return whether posts are grouped by user."""
        return not self.read_options.no_users

    @property
    def writes_individual_rows(self) -> bool:
        """Return whether the output may contain rows about single posts and users."""
        return not self.options.groups_only

    @property
    def drops_repeats(self) -> bool:
        """Return whether a user's repeats of their own posts are rejected."""
        return self.has_users and not self.read_options.keep_repeats

    @property
    def key_check(self) -> str | None:
        """Return a digest that shows only whether two runs had the same pseudonymisation key."""
        return self.pseudonymizer.key_check if self.pseudonymizer else None

    @property
    def kept_output_names(self) -> dict[str, str]:
        """Map each kept column's name in a batch of posts to its name in the output."""
        columns = self.read_options.kept_columns
        reserved_names = _list_post_columns(self.configs) | set(self.metadata_names)
        output_names = assign_output_names(list(columns), reserved_names, "kept_")
        return {column: output_names[name] for name, column in columns.items()}

    @property
    def kept_user_names(self) -> dict[str, str]:
        """Map the output name of each kept column, except the posts' text, to its name in `users/`."""
        text_columns = [self.read_options.kept_columns[name] for name in self.kept_text_columns]
        names = [name for column, name in self.kept_output_names.items() if column not in text_columns]
        return assign_output_names(
            names, _list_user_columns(self.configs) | set(self.metadata_names), "kept_"
        )

    @property
    def metadata_names(self) -> list[str]:
        """Return the output names of the columns of `--metadata`."""
        return list(self.metadata.output_names.values()) if self.metadata else []

    @property
    def metadata_group_names(self) -> dict[str, str]:
        """Map each name in `--group-by` that refers to `--metadata` to its name in the output."""
        return self.metadata.group_names if self.metadata else {}

    @property
    def kept_group_columns(self) -> dict[str, str]:
        """Map each name in `--group-by` that refers to the corpus to its name in a batch of posts."""
        names = (name for name in self.options.group_by if name not in self.metadata_group_names)
        return {name: self.read_options.kept_columns[name] for name in names}

    @property
    def group_keys(self) -> dict[str, str]:
        """Map each group key in a table of sums to its name in the output."""
        names = {name: self.kept_output_names[column] for name, column in self.kept_group_columns.items()}
        names |= self.metadata_group_names
        return {f"group {index}": names[name] for index, name in enumerate(self.options.group_by)}

    @property
    def group_tables(self) -> dict[str, dict[str, str]]:
        """Map each requested table of groups to its keys, and those to their names in the output."""
        names = self.group_keys
        trends = {"trends": names | {"period": "period"}} if self.options.period else {}
        return ({"groups": names} if names else {}) | trends

    def get_group_configs(self, table: str, varying_names: Collection[str]) -> list[ModelConfig]:
        """Return the models of one of `group_tables`, if the kept `varying_names` vary within a user."""
        has_whole_users = table == "groups" and set(varying_names).isdisjoint(self.group_keys.values())
        return self.configs if has_whole_users else self.per_post_configs

    def list_user_columns(self, varying_names: Collection[str]) -> list[str]:
        """List the metadata and kept columns of `users/`, if the kept `varying_names` vary within a user."""
        if not (self.has_users and self.writes_individual_rows):
            return []
        kept_names = [
            user_name for name, user_name in self.kept_user_names.items() if name not in varying_names
        ]
        return self.metadata_names + kept_names

    def list_scratch_files(self, directory_name: str) -> list[Location]:
        """List the complete files in a scratch directory, sorted by the item index that names them."""
        files = [file for file in (self.scratch / directory_name).list_files() if file.name.isdigit()]
        return sorted(files, key=lambda file: int(file.name))


def add_group_columns(
    read_options: ReadOptions, options: ScoreOptions, metadata: UserMetadata | None = None
) -> ReadOptions:
    """Add the `--group-by` columns that `metadata` lacks to `keep`, so that they are read from the corpus."""
    known_names = {*read_options.keep, *(find_group_columns(metadata, options.group_by) if metadata else ())}
    missing_columns = [name for name in options.group_by if name not in known_names]
    return read_options.model_copy(update={"keep": (*read_options.keep, *missing_columns)})


def _list_post_columns(configs: Sequence[ModelConfig]) -> set[str]:
    return RESERVED_COLUMNS | {name for config in configs for name in config.output_schema.names}


def _list_user_columns(configs: Sequence[ModelConfig]) -> set[str]:
    return {*build_user_schema(configs).names, *(format_text_set_column(config.name) for config in configs)}


def _get_result_options(options: ScoreOptions) -> dict[str, Any]:
    """Return the options that affect the result, in the form that the run identity hashes."""
    group_by = options.group_by[0] if len(options.group_by) == 1 else options.group_by or None
    languages = {"languages": options.languages} if options.languages else {}
    return options.model_dump(include=_RESULT_OPTIONS) | {"group_by": group_by} | languages


def _resolve_model_sources(options: ScoreOptions, read_options: ReadOptions) -> list[str]:
    if options.model:
        return [resolve_model_source(source) for source in options.model]
    return [name for name in STARTERS if not (read_options.no_users and read_config(name).per_user)]


def _check_models(configs: list[ModelConfig], read_options: ReadOptions, options: ScoreOptions) -> None:
    if read_options.no_users:
        for config in configs:
            if config.per_user:
                raise InputError(
                    f"--model {config.name} is a per-user model and is incompatible with --no-users. "
                    "Remove one of them."
                )
        if flag := _find_given_flag(options, "period", "group_by", "norms"):
            raise InputError(f"{flag} needs users and is incompatible with --no-users. Remove one of them.")
    flag = _find_given_flag(options, "period", "embeddings")
    if flag and all(config.per_user for config in configs):
        raise InputError(f"{flag} needs a model that scores posts. Add one with --model, or remove {flag}.")


def _check_source(source: PostSource, options: ScoreOptions) -> None:
    if options.pseudonymise and source.kept_text_columns:
        raise InputError(
            "--keep names the text column, which identifies a post's author and is incompatible with "
            "--pseudonymise. Remove one of them."
        )
    if options.period and not source.has_times:
        raise InputError(
            f"--period {options.period} needs the posts' times. Name their column with --time-column."
        )


def _find_given_flag(options: ScoreOptions, *field_names: str) -> str | None:
    return next((f"--{name.replace('_', '-')}" for name in field_names if getattr(options, name)), None)
