"""The declarative description of a platform's records, whatever container holds them.

A field is a path such as `user.id_str`, or several paths joined by " or ", of which the first with a value is
used. A path matches a nested field and a flattened column (`user.id_str`, `user_id_str`) alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

# Rejection reasons, as they appear in the output.
REPOST = "repost"
PRIVATE = "private"
DELETED = "deleted"
SUPERSEDED = "superseded"
NOT_A_POST = "not_a_post"
NO_USER = "no_user"
BOT = "bot"

# Patterns for a Rule. They cover how JSON, pandas, R and spreadsheets write a value.
IS_TRUE = r"true|t|yes|1"
IS_EMPTY = r"|na|nan|<na>|null|none|#?n/a|\\N|false|no|0|-1|\{\}|\[\]"


class Derived(NamedTuple):
    """A field that `function` computes from the string arrays of `inputs`. It needs only the first input."""

    function: Callable[..., pa.Array]  # top-level, because it is pickled
    inputs: tuple[str, ...]


Field = str | Derived


class Rule(NamedTuple):
    """Rejects the rows whose `field` matches all of `pattern`, ignoring case and a final `.0`. Null is ""."""

    reason: str
    field: Field
    pattern: str = IS_TRUE
    is_negated: bool = False


def reject_unless(reason: str, field: Field, pattern: str) -> Rule:
    """Build the rule that rejects the rows whose `field` does not match `pattern`."""
    return Rule(reason, field, pattern, is_negated=True)


class RevisionFields(NamedTuple):
    """The fields by which one record deletes or replaces the posts of others, in any file."""

    namespace: str  # of the ids
    line_pattern: bytes  # occurs in every line of JSON that revises a post; other lines are not parsed
    deleted_id: Field
    edit_history: Field | None = None  # the ids of all versions of a post, where each has its own
    updated_id: Field | None = None  # where the versions of a post share one id
    version: Field | None = None  # distinguishes such versions
    is_account_active: Field | None = None
    event_time: Field | None = None


@dataclass(frozen=True, eq=False)
class Platform:
    """The rules for one record layout. A role that is unset, or absent from a table, is detected by name."""

    name: str | None  # the value of --format
    signature: tuple[str, ...]  # the fields that identify it; all must exist
    user: Field | None = None
    text: tuple[Field, ...] = ()  # concatenated, such as a title and a body
    id: Field | None = None
    time: Field | None = None
    markup: Callable[[pa.Array], pa.Array] | None = None
    rules: tuple[Rule, ...] = ()  # the first that matches gives the reason
    revisions: RevisionFields | None = None
    is_user_fallback: bool = False  # a column with a conventional name takes precedence over `user`

    @property
    def fields(self) -> list[Field]:
        """All fields that the platform reads."""
        revision_fields = self.revisions[2:] if self.revisions else ()
        roles = (self.user, *self.text, self.id, self.time)
        return [field for field in (*roles, *(rule.field for rule in self.rules), *revision_fields) if field]


def get_inputs(field: Field) -> tuple[str, ...]:
    """Return the stored fields from which `field` is computed."""
    return (field,) if isinstance(field, str) else field.inputs
