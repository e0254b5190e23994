"""The directory that `submit` uploads besides this package: the commands and the local files they name."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from ray_persona.errors import InputError
from ray_persona.models.sources import ModelReference, split_model_name
from ray_persona.profiles.pseudonyms import KEY_VARIABLE
from ray_persona.training.options import SettingsOptions

_MANIFEST_FILE = "job.json"
_MAX_BUNDLE_BYTES = 95 * 2**20  # the Jobs API accepts 100 MiB

# Options whose files are uploaded. Corpora and outputs are not: the cluster must have access to them.
_MODEL_OPTIONS = ("model", "models", "init", "teacher")
_FILE_OPTIONS = ("config", "only_users", "metadata")
_OUTPUT_OPTIONS = ("out", "work_dir")

_log = logging.getLogger(__name__)


def list_requirements() -> list[str]:
    """Return this package's requirement specifiers, without those of its extras."""
    return [line for line in metadata.requires("ray-persona") or [] if "extra ==" not in line]


def write_bundle(
    directory: Path,
    entrypoint: Path,
    commands: Sequence[Sequence[str]],
    steps: Sequence[Mapping[str, Any]],
    overrides: Mapping[str, Any],
    variable_names: Iterable[str],
) -> None:
    """Write `entrypoint`, the manifest and the input files to `directory`. `steps` are the parsed `commands`.

    Arguments and environment variables go in the manifest, because Ray displays a job's command line and
    environment.
    """
    files = {entrypoint.name: entrypoint}  # path in the bundle -> local file
    uploads: dict[str, str] = {}  # argument -> path in the bundle
    output_paths: set[Path] = set()
    lexicon_paths = [_get_lexicon_path(step) for step in steps]
    for step, lexicon_path in zip(steps, lexicon_paths, strict=True):
        file_paths = [*_get_local_paths(step, _FILE_OPTIONS), *filter(None, [lexicon_path])]
        for argument in [*_get_model_paths(step), *file_paths]:
            path = _to_absolute_path(argument)
            is_earlier_output = any(path.is_relative_to(output_path) for output_path in output_paths)
            if argument in uploads or is_earlier_output or not os.path.exists(path):
                continue
            bundle_path = f"files/{len(uploads)}/{path.name}"
            new_files = _list_files(path, bundle_path)
            if sum(file.stat().st_size for file in (files | new_files).values()) > _MAX_BUNDLE_BYTES:
                _log.warning(f"{path} is too large to upload. It must exist at that path on the cluster.")
            elif new_files:
                uploads[argument] = bundle_path
                files |= new_files
        output_paths.update(map(_to_absolute_path, _get_local_paths(step, _OUTPUT_OPTIONS)))
    if KEY_VARIABLE in os.environ and any(step.get("pseudonymise") for step in steps):
        variable_names = [*variable_names, KEY_VARIABLE]
    manifest = {
        "commands": commands,
        "overrides": overrides,
        "working_directory": os.getcwd(),
        "uploads": uploads,
        "lexicon_paths": lexicon_paths,
        "environment": {name: _get_environment_variable(name) for name in variable_names},
        "libraries": [re.split(r"[^\w.-]", requirement)[0] for requirement in list_requirements()],
    }
    for bundle_path, file in files.items():
        (directory / bundle_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, directory / bundle_path)
    (directory / _MANIFEST_FILE).write_text(json.dumps(manifest))


class JobBundle:
    """The output of `write_bundle`, read on the cluster."""

    def __init__(self, manifest_path: Path) -> None:
        manifest = json.loads(manifest_path.read_text())
        self.commands: list[list[str]] = manifest["commands"]
        self.overrides: dict[str, object] = manifest["overrides"]
        self._working_directory: str = manifest["working_directory"]
        self._lexicon_paths: list[str | None] = manifest["lexicon_paths"]
        self._uploads = {
            argument: str(manifest_path.parent / bundle_path)
            for argument, bundle_path in manifest["uploads"].items()
        }

    def localize_steps(self, steps: Sequence[dict[str, Any]]) -> None:
        """Replace the paths in `steps` with the uploaded copies, and change to the submitter's directory."""
        for step, lexicon_path in zip(steps, self._lexicon_paths, strict=True):
            for name in (*_MODEL_OPTIONS, *_FILE_OPTIONS):
                if isinstance(value := step.get(name), list):
                    step[name] = [self._localize_argument(argument) for argument in value]
                elif value:
                    step[name] = self._localize_argument(value)
            if lexicon_path in self._uploads:
                other_assignments = [
                    assignment
                    for assignment in step.get("set", [])
                    if assignment.partition("=")[0].strip() != "lexicon"
                ]
                step["set"] = [*other_assignments, f"lexicon={json.dumps(self._uploads[lexicon_path])}"]
        try:
            os.chdir(self._working_directory)  # on a shared file system, relative paths keep their meaning
        except OSError:
            self._require_absolute_outputs(steps)

    def _localize_argument(self, argument: str) -> str:
        """Replace the path in `argument` with its uploaded copy, and keep a `NAME=` prefix."""
        name, path = split_model_name(argument)
        if argument not in self._uploads and name and path in self._uploads:
            return f"{name}={self._uploads[path]}"
        return self._uploads.get(argument, argument)

    def _require_absolute_outputs(self, steps: Sequence[Mapping[str, Any]]) -> None:
        """Reject a relative output path, which would resolve against the head node's working directory."""
        for step in steps:
            for path in _get_local_paths(step, _OUTPUT_OPTIONS):
                if not os.path.isabs(os.path.expanduser(path)):
                    raise InputError(
                        f"The cluster cannot access {self._working_directory}, so it cannot write {path}. "
                        "Use object storage such as s3://, or a file system that every node mounts."
                    ) from None


def _get_local_paths(step: Mapping[str, Any], option_names: Iterable[str]) -> list[str]:
    """Return the values of these options in `step` that are not URIs."""
    values = [step[name] for name in option_names if step.get(name)]
    paths = [path for value in values for path in (value if isinstance(value, list) else [value])]
    return [path for path in paths if "://" not in path]


def _get_model_paths(step: Mapping[str, Any]) -> list[str]:
    """Return the local paths of the models in `step`, without their `NAME=` prefixes."""
    sources = _get_local_paths(step, _MODEL_OPTIONS)
    return [split_model_name(source)[1] for source in sources if ModelReference.parse(source).kind == "path"]


def _get_lexicon_path(step: Mapping[str, Any]) -> str | None:
    """Return the `lexicon` setting of `step`, from --set or --config, if it is a local path."""
    config_paths = (path for path in _get_local_paths(step, ["config"]) if _to_absolute_path(path).is_file())
    options = SettingsOptions(config=next(config_paths, None), set=step.get("set", ()))
    lexicon = options.load_overrides().get("lexicon")
    return lexicon if isinstance(lexicon, str) and "://" not in lexicon else None


def _to_absolute_path(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _list_files(path: Path, bundle_path: str) -> dict[str, Path]:
    """Map paths under `bundle_path` to the file at `path`, or to the files in the directory at `path`."""
    if path.is_file():
        return {bundle_path: path}
    files = {file.relative_to(path): file for file in sorted(path.rglob("*")) if file.is_file()}
    # Hidden files are version control data, checkpoints, or a .gitignore that Ray would apply.
    return {f"{bundle_path}/{name}": file for name, file in files.items() if "/." not in f"/{name}"}


def _get_environment_variable(name: str) -> str:
    if "=" in name:
        raise InputError(
            "--env takes only a variable's name, so that no secret appears in a command line. "
            "Export the variable, and pass --env NAME."
        )
    if name not in os.environ:
        raise InputError(f"--env {name}: the variable is not set. Export it first.")
    return os.environ[name]
