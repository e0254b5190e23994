"""Extraction of records from their envelopes: wrappers, API pages, stream frames and threads."""

from collections.abc import Iterable
from typing import Any

from ray_persona.corpus.columns import find_role_columns

Record = dict[str, Any]

_LIST_KEYS = (
    *("posts", "data", "tweets", "comments", "items", "records", "rows", "results"),
    *("statuses", "feed", "messages", "orderedItems", "children", "list"),
)
_OBJECT_KEYS = (
    *("data", "payload", "tweet", "thread", "chats"),
    *("messages", "feed", "results", "items", "statuses"),  # pandas reads a page as a row per item
)
ENVELOPE_KEYS = frozenset((*_LIST_KEYS, *_OBJECT_KEYS, "snippet", "replies"))
_OWN_KEYS = ("id", "type", "name")  # they describe the envelope, so a record does not inherit them
_MAX_DEPTH = 512  # Reddit nests each reply four levels deep


def extract_records(
    value: Any, extra_keys: tuple[str, ...] = (), text_key: str | None = None, depth: int = 0
) -> list[Record]:
    """Return the records in the JSON `value`, each merged with the scalar fields of its envelopes.

    `extra_keys` also name lists of records. An object with a string at `text_key` is a record, never an
    envelope. Raise TypeError if `value` holds anything but objects.
    """
    if depth > _MAX_DEPTH or type(value) not in (dict, list):
        raise TypeError("A record must be an object.")
    if type(value) is list:
        return [record for item in value for record in extract_records(item, extra_keys, text_key, depth + 1)]
    if "replies" in value or "snippet" in value:
        comment, replies = _split_thread(value)
        if replies or comment is not value:
            return [comment, *extract_records(replies, extra_keys, text_key, depth + 1)]
    if type(value.get("body") or value.get("text") or value.get(text_key)) is str or not (
        key := _find_content_key(value, extra_keys)
    ):
        return [value]
    records = extract_records(value[key], extra_keys, text_key, depth + 1)
    context = _build_context(value, key)
    if type(includes := value.get("includes")) is dict:  # X lists the authors of a page separately
        authors = {user.get("id"): user for user in includes.get("users") or ()}
        return [{**context, "author": authors.get(record.get("author_id")), **record} for record in records]
    return [context | record for record in records] if context else records


def _build_context(envelope: Record, key: str) -> Record:
    """Return the fields that the records under `key` inherit from `envelope`."""
    excluded_types = (
        list if type(envelope[key]) is dict else list | dict
    )  # a page's objects describe the page
    context = {
        name: value
        for name, value in envelope.items()
        if not isinstance(value, excluded_types) and name not in (key, "includes", *_OWN_KEYS)
    }
    if key == "messages":
        chat = {name: envelope[name] for name in _OWN_KEYS if name in envelope}
        if type(participants := envelope.get("participants")) is list:
            chat["participant_count"] = len(participants)
        context |= {"chat": chat} if chat else {}
        context |= {name: envelope[name] for name in ("guild", "channel") if name in envelope}
    elif type(meta := envelope.get("meta")) is dict and "result_count" in meta:
        context["meta"] = meta
    return context


def has_envelope_paths(names: Iterable[str]) -> bool:
    """Return whether one of `names` is a flattened path into an envelope, such as `data.text`."""
    return any(name.partition(".")[0] in ENVELOPE_KEYS for name in names if "." in name)


def find_record_lists(record: Record) -> list[str]:
    """Return the keys of `record` that hold a list of objects with a text field."""
    return [
        key
        for key, value in record.items()
        if type(value) is list
        and value
        and type(value[0]) is dict
        and find_role_columns("text", list(value[0]))
    ]


def _find_content_key(value: Record, extra_keys: tuple[str, ...]) -> str | None:
    """Return the key under which `value` encloses records, or None if it is a record itself."""
    if not extra_keys and value.keys().isdisjoint(ENVELOPE_KEYS):
        return None
    list_keys = [key for key in (*_LIST_KEYS, *extra_keys) if type(value.get(key)) is list]
    keys = [
        *(key for key in list_keys if value[key] and type(value[key][0]) is dict),
        *(key for key in _OBJECT_KEYS if type(value.get(key)) is dict),
        *(key for key in list_keys if not value[key] and key != "comments"),  # a page without results
    ]
    texts = [name for name, cell in value.items() if type(cell) is str and name != "status"]
    return keys[0] if keys and not find_role_columns("text", texts) else None


def _split_thread(value: Record) -> tuple[Record, Any]:
    """Return the first comment of a thread of YouTube, Reddit or Bluesky, and its replies."""
    snippet, replies = value.get("snippet"), value.get("replies")
    if type(snippet) is dict and type(comment := snippet.get("topLevelComment")) is dict:
        return {"id": value.get("id"), **comment}, (replies or {}).get("comments") or []
    is_listing = type(replies) is dict and replies.get("kind") == "Listing"
    return value, replies if is_listing or (type(replies) is list and type(value.get("post")) is dict) else []
