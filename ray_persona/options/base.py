"""The base class of option groups, and validators for the keyword arguments of the Python API."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set, ValuesView
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from ray_persona.errors import InputError


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Convert one value, a collection of values or None to a tuple.

    A string, a mapping and a table each count as one value. A NumPy array or pandas Index is a collection.
    """
    if value is None:
        return ()
    if isinstance(value, str | bytes):
        return (value,)
    if isinstance(value, set | frozenset):  # its order differs between processes, and would change digests
        return tuple(sorted(value, key=str))
    is_collection = (
        isinstance(value, Sequence | Set | ValuesView | Iterator) or getattr(value, "ndim", 0) == 1
    )
    return tuple(value) if is_collection else (value,)


# Not a `type` statement: `cli.flags` unwraps `Annotated` and unions only.
StringTuple = Annotated[tuple[str, ...], BeforeValidator(as_tuple)]


class Options(BaseModel):
    """A group of validated values that a user passes as flags, keyword arguments or YAML keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, and raise InputError for the first invalid or unknown one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            key = ".".join(map(str, details["loc"]))
            if details["type"] == "extra_forbidden":
                raise _build_unknown_name_error(key, cls.model_fields) from None
            reason = details["msg"].removeprefix("Value error, ")
            raise InputError(f"{key} = {details['input']!r}: {reason}" if key else reason) from None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Parse this class's fields from `arguments`, such as `locals()`, and ignore the other keys."""
        return cls.parse({name: arguments[name] for name in cls.model_fields if name in arguments})


def check_keywords[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate `function` so that an unknown keyword raises an InputError naming the nearest parameter."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call_with_known_keywords(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for keyword in kwargs:
            if keyword not in names:
                raise _build_unknown_name_error(keyword, names)
        return function(*args, **kwargs)

    return call_with_known_keywords


def _build_unknown_name_error(name: str, known_names: Collection[str]) -> InputError:
    (nearest,) = get_close_matches(name, known_names, n=1, cutoff=0)
    return InputError(f"There is no setting {name!r}. The nearest is {nearest!r}.")
