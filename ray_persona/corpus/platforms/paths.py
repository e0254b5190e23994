"""Resolution of a platform's paths to the columns of a container."""

from collections.abc import Sequence
from functools import lru_cache

from ray_persona.corpus.columns import normalize_column_name

_ID_KEYS = ("id_str", "id", "uri")
_normalize_path = lru_cache(maxsize=1 << 14)(normalize_column_name)


class PathIndex:
    """The columns `names`, by path. Letter case and the separator of a flattened path are ignored."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)
        self._exact_names = set(names)
        self._normalized_names = {_normalize_path(name): name for name in reversed(names)}
        self._parents = {name[:index] for name in names for index, mark in enumerate(name) if mark == "."}

    def find_columns(self, field: str) -> list[str]:
        """Return the columns of each path in `field`. An object is represented by its id, or its fields."""
        return [column for path in field.split(" or ") for column in self._find_path(path)]

    def _find_path(self, path: str) -> list[str]:
        if path in self._parents:
            ids = [name for key in _ID_KEYS if (name := f"{path}.{key}") in self._exact_names]
            children = ids or [name for name in self._names if name.startswith(f"{path}.")]
            return [path] * (path in self._exact_names) + children
        if path in self._exact_names:
            return [path]
        column = self._normalized_names.get(_normalize_path(path))
        return [column] if column else []
