"""Temporary changes to attributes and environment variables, which a Python caller gets back unchanged."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Set an existing attribute of `target` for the duration of the block."""
    original_value = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original_value)


@contextmanager
def override_environment(**variables: str | None) -> Iterator[None]:
    """Set environment variables for the duration of the block. A value of None unsets the variable."""
    original_values = {name: os.environ.get(name) for name in variables}
    _update_environment(variables)
    try:
        yield
    finally:
        _update_environment(original_values)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
