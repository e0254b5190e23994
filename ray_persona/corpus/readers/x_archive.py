"""The reader of an X account's archive, of which only the posts and the account id are read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import pyarrow as pa

from ray_persona.corpus.readers.base import RowBatch
from ray_persona.corpus.readers.envelopes import Record
from ray_persona.corpus.readers.json_values import iter_json_document
from ray_persona.corpus.readers.records import JsonReader
from ray_persona.corpus.readers.streams import FileStream, Span
from ray_persona.corpus.times import to_timestamps
from ray_persona.corpus.values import to_string_array
from ray_persona.errors import InputError

ARCHIVE_PREFIX = re.compile(r"\ufeff?\s*window\.YTD\.(\w+)\.part\d+\s*=\s*")
_TEXT_COLUMN = "full_text"


class XArchiveReader(JsonReader):
    """Reads `tweets.js`, with the user from `account.js` and long posts from `note-tweet.js`."""

    platform_name = "x-archive"

    def __init__(self, stream: FileStream, expected_columns: Sequence[str]) -> None:
        content_type, start = _parse_prefix(stream)
        if content_type not in ("tweet", "tweets"):
            raise InputError(
                f"{stream.file} is a part of an X archive that is never read. Name the archive's directory."
            )
        account_file = stream.file.find_sibling("account.js")
        self._notes_file = stream.file.find_sibling("note-tweet.js")
        self.companion_files = tuple(file for file in (account_file, self._notes_file) if file)
        self._account_id = (
            next(_iter_items(FileStream.from_file(account_file), "account"), {}).get("accountId")
            if account_file
            else None
        )
        super().__init__(stream, start, expected_columns)

    def _extract_records(self, value: Any) -> list[Record]:
        account = {"accountId": self._account_id} if self._account_id else {}
        return [record | account for record in super()._extract_records(value)]

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield the posts, with the full text in place of a truncated one."""
        notes = self._read_notes() if _TEXT_COLUMN in names else {}
        for row_batch in super().parse_rows(span, [*names, "created_at"]):
            if notes:
                times = to_timestamps(row_batch.cells["created_at"]).to_pylist()
                texts = row_batch.cells[_TEXT_COLUMN].to_pylist()
                full_texts = [
                    _find_full_text(text, notes.get(time, ()))
                    for time, text in zip(times, texts, strict=True)
                ]
                row_batch.cells[_TEXT_COLUMN] = pa.array(full_texts, pa.string())
            yield row_batch

    def _read_notes(self) -> dict[object, list[str]]:
        """Index the long posts' texts by time, within 2 seconds: a note does not hold its post's id."""
        items = (
            list(_iter_items(FileStream.from_file(self._notes_file), "noteTweet")) if self._notes_file else []
        )
        times = to_timestamps(to_string_array([item.get("createdAt") for item in items])).to_pylist()
        cores = (item.get("core") for item in items)
        texts = to_string_array(
            [core.get("text") if isinstance(core, dict) else None for core in cores]
        ).to_pylist()
        notes: dict[object, list[str]] = defaultdict(list)
        for time, text in zip(times, texts, strict=True):
            for seconds in range(-2, 3) if time and text else ():
                notes[time.replace(microsecond=0) + timedelta(seconds=seconds)].append(text)
        return notes


def _parse_prefix(stream: FileStream) -> tuple[str, int]:
    """Return the content type in `window.YTD.TYPE.part0 = `, and the offset of the JSON after it."""
    match = ARCHIVE_PREFIX.match(stream.read_head().decode(errors="replace"))
    if not match:
        raise InputError(
            f"{stream.file} does not start with 'window.YTD.', as an X archive's files do. "
            "Check the file and --format."
        )
    return match[1], match.end()


def _iter_items(stream: FileStream, key: str) -> Iterator[Record]:
    for batch in iter_json_document(stream, _parse_prefix(stream)[1]):
        items = (value.get(key) for _, value in batch.numbered_values if isinstance(value, dict))
        yield from (item for item in items if isinstance(item, dict))


def _find_full_text(text: str | None, notes: Sequence[str]) -> str | None:
    if not text or text.startswith("RT @"):
        return text
    return next((note for note in notes if _get_match_key(note) == _get_match_key(text)), text)


def _get_match_key(text: str) -> str:
    """Return the first 40 word characters of `text`, without mentions, URLs and entities."""
    return re.sub(r"@\w+|https?://\S+|&\w+;|\W", "", text)[:40]
