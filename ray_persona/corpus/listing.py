"""Listing of directories and globs, without hidden files, metadata and ray-persona's own output."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import groupby

from pyarrow import fs

from ray_persona.corpus.outputs import is_output_directory
from ray_persona.errors import InputError
from ray_persona.storage.location import Location

_COMPRESSION_SUFFIX = r"\.(?:gz|zst|zstd|bz2|xz)$"
_DATA_SUFFIX = (
    r"\.(?:csv|tsv|tab|psv|jsonl?|ndjson|parquet|pq|src|js|arrows?|feather|ipc|xlsx?|xlsm|zip"
    r"|ods|sav|dta|rds|rdata|pkl|pickle|avro|orc|sqlite3?|duckdb|tar|tgz|7z|rar)$"  # refused with a remedy
)
_EXCLUDED_PATH = (
    r"/(?:readme|licen[cs]e)(?:\.txt)?$|/(?:emotions|truth)\.txt$|/dataset_dict\.json$"
    r"|\.(?:md|pdf|html|css|svg|ico|woff2?|ttf|png|jpe?g|gif|webp|mp[34]|mov|webm|ogg|tgs|docx?|pptx|dicx?|py|ipynb|ya?ml|log|crc|tgt)$"
    r"|/(?!tweets?(?:-part\d+)?\.js$)[^/]*\.js$|/direct_messages?\w*_media/"  # the rest of an X archive
)
_METADATA_SIBLINGS = {  # if a name in a directory matches a key, those that match its value are metadata
    r"outbox\.json": r"(?:actor|likes|bookmarks)\.json",
    r"utterances\.jsonl": r"(?:speakers|users|conversations|corpus|index)\.json",
    r"dataset_info\.json": r"(?:dataset_info|state)\.json|cache-\w+\.arrow",  # Hugging Face
    r"data_\d*\.json": r"(?:users|errors)_\d*\.json|query",  # academictwitteR
}


def list_input_files(root: Location, output_directories: set[str]) -> list[tuple[fs.FileInfo, bool]]:
    """List the files of one input as (info, is_optional) pairs.

    The skipped output directories are added to `output_directories`.
    """
    skipped_directories: set[str] = set()
    info = root.get_info()
    if info.is_file:
        return [(info, False)]
    if info.type == fs.FileType.Unknown:
        raise InputError(f"{root} is a pipe or a device. Save it to a file first.")
    if info.type == fs.FileType.Directory:
        listing = _list_post_files(root, root.path, skipped_directories)
    elif glob.has_magic(root.path):
        matches = _expand_glob(root, skipped_directories)
        listing = _select_post_files(info for info in matches if info.is_file)
        for directory in (info for info in matches if info.type == fs.FileType.Directory):
            listing += _list_post_files(root, directory.path, skipped_directories)
    else:
        raise InputError(f"There is no file or directory {root}. Check the path.")
    output_directories |= skipped_directories
    if not listing and not skipped_directories:
        raise InputError(f"{root} holds no file of posts. Check the path; docs/formats.md lists the formats.")
    return listing


def select_members(paths: Iterable[str]) -> dict[str, bool]:
    """Select among the `paths` of a zip file as in a directory. Return whether each is optional."""
    infos = _drop_hidden([fs.FileInfo(f"/{path}", fs.FileType.File) for path in paths], "/")
    return {info.path[1:]: is_optional for info, is_optional in _select_post_files(infos)}


def has_data_suffix(name: str) -> bool:
    """Return whether the file `name` has the suffix of a data format or of a compression."""
    return bool(re.search(f"{_DATA_SUFFIX}|{_COMPRESSION_SUFFIX}", name.lower()))


def _expand_glob(pattern: Location, skipped_directories: set[str]) -> list[fs.FileInfo]:
    """Expand `pattern` one level at a time, so that only directories that can match are listed."""
    parts = pattern.path.split("/")
    literal_count = next(index for index, part in enumerate(parts) if glob.has_magic(part))
    prefix = "/".join(parts[:literal_count]) or "/"
    matches = [pattern.with_path(prefix).get_info()]
    output_directories: set[str] = set()
    for part in parts[literal_count:]:
        directories = [info for info in matches if info.type == fs.FileType.Directory]
        matches = directories[:] if part == "**" else []
        for directory in directories:
            children = pattern.with_path(directory.path).list_entries(recursive=part == "**")
            output_directories |= _find_output_directories(pattern, children) - {prefix}
            matches += [
                info for info in _drop_hidden(children, directory.path) if fnmatchcase(info.base_name, part)
            ]
    matches.sort(key=lambda info: info.path)
    inputs = _drop_descendants(matches, output_directories, skipped_directories)
    if "posts" in parts[literal_count:] and not inputs:  # as in runs/*/posts
        skipped_directories.clear()
        return matches
    return inputs


def _find_output_directories(root: Location, infos: list[fs.FileInfo]) -> set[str]:
    """Return those parents of `infos` that ray-persona wrote."""
    child_names = defaultdict(set)
    for info in infos:
        parent, _, name = info.path.rpartition("/")
        child_names[parent].add(name)
    return {path for path, names in child_names.items() if is_output_directory(root.with_path(path), names)}


def _drop_descendants(
    infos: list[fs.FileInfo], directories: set[str], skipped_directories: set[str]
) -> list[fs.FileInfo]:
    """Drop the `infos` below `directories`, and add those that had any to `skipped_directories`."""
    prefixes = tuple(f"{directory}/" for directory in directories)
    inputs = []
    for info in infos:
        if info.path.startswith(prefixes):
            skipped_directories.add(min(prefix for prefix in prefixes if info.path.startswith(prefix))[:-1])
        else:
            inputs.append(info)
    return inputs


def _drop_hidden(infos: list[fs.FileInfo], directory: str) -> list[fs.FileInfo]:
    hidden = r"/(?:\.|~\$|__MACOSX|_(?:SUCCESS|temporary|delta_log|(?:common_)?metadata|committed|started))"
    return [info for info in infos if not re.search(hidden, info.path[len(directory.rstrip("/")) :])]


def _list_post_files(
    root: Location, directory: str, skipped_directories: set[str]
) -> list[tuple[fs.FileInfo, bool]]:
    infos = root.with_path(directory).list_entries(recursive=True)
    output_directories = _find_output_directories(root, infos)
    inputs = _drop_descendants(_drop_hidden(infos, directory), output_directories, skipped_directories)
    return _select_post_files(info for info in inputs if info.is_file)


def _select_post_files(infos: Iterable[fs.FileInfo]) -> list[tuple[fs.FileInfo, bool]]:
    """Return (info, is_optional) for each file whose name does not exclude posts."""
    selected: list[tuple[fs.FileInfo, bool]] = []
    sorted_infos = sorted(infos, key=lambda info: posixpath.split(info.path))
    for _, group in groupby(sorted_infos, lambda info: posixpath.dirname(info.path)):
        names = [(info, get_uncompressed_name(info.path).lower()) for info in group]
        metadata_patterns = [
            pattern
            for key, pattern in _METADATA_SIBLINGS.items()
            if any(re.fullmatch(key, name) for _, name in names)
        ]
        selected += [
            (info, not has_data_suffix(info.base_name))
            for info, name in names
            if not any(re.fullmatch(pattern, name) for pattern in metadata_patterns)
            and not re.search(_EXCLUDED_PATH, f"{posixpath.dirname(info.path)}/{name}")
        ]
    return selected


def get_uncompressed_name(path: str) -> str:
    """Return the base name of `path` without a compression suffix."""
    return re.sub(_COMPRESSION_SUFFIX, "", posixpath.basename(path))
