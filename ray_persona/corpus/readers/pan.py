"""The reader of PAN 2015: one XML file per user, with the labels in `truth.txt` in the same directory."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
from defusedxml import DefusedXmlException, ElementTree

from ray_persona.corpus.columns import ColumnRoles
from ray_persona.corpus.files import InputFile
from ray_persona.corpus.readers.base import Reader, RowBatch
from ray_persona.corpus.readers.research import TRAITS
from ray_persona.corpus.readers.streams import MAX_LINE_BYTES, FileStream, Span
from ray_persona.corpus.values import to_string_array
from ray_persona.errors import InputError, SensitiveInputError

_LABEL_COLUMNS = ("gender", "age", *TRAITS)


class PanReader(Reader):
    """Reads the XML file of one user."""

    format, task = "pan15", "traits"
    columns = ColumnRoles("user_id", ("text",))

    def __init__(self, stream: FileStream) -> None:
        self.stream, self.file = stream, stream.file
        self.user = re.sub(r"(?i)\.xml$", "", stream.file.uncompressed_name)
        labels_file = stream.file.find_sibling("truth.txt")
        self.companion_files = (labels_file,) if labels_file else ()
        self._user_labels = self.read_labels().get(self.user)
        self.column_names = ("user_id", "text", *(_LABEL_COLUMNS if labels_file else ()))

    @property
    def person(self) -> str:
        """A key made of the user's labels. Some people appear under several ids, with identical labels."""
        return ":::".join(self._user_labels) if self._user_labels else self.user

    def read_labels(self) -> dict[str, list[str]]:
        """Return the label values of every user in `truth.txt`."""
        return _read_labels_file(self.companion_files[0]) if self.companion_files else {}

    def parse_rows(self, span: Span, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield one batch with a row per document."""
        author = self._parse_xml()
        documents = author.findall("document") or author.findall("documents/document")
        texts = to_string_array(["".join(document.itertext()) for document in documents])
        constants = {"user_id": self.user, **dict(zip(_LABEL_COLUMNS, self._user_labels or (), strict=False))}
        cells = {name: pa.repeat(pa.scalar(constants.get(name), pa.string()), len(texts)) for name in names}
        yield RowBatch(cells | {"text": texts}, np.arange(len(texts)) + 1)

    def _parse_xml(self) -> ElementTree.Element:
        content = bytearray()
        for chunk, _ in self.stream.iter_chunks():
            content += chunk
            if len(content) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.file} is longer than {MAX_LINE_BYTES >> 20} MB, the limit for XML. Split it."
                )
        try:
            return ElementTree.fromstring(
                bytes(content) if self.stream.encoding == "utf-8" else content.decode()
            )
        except DefusedXmlException:
            raise InputError(f"{self.file} declares XML entities, which are refused. Remove them.") from None
        except (ElementTree.ParseError, LookupError, ValueError) as error:
            cause = f"({error})"
            raise SensitiveInputError(
                f"{self.file} is not well-formed XML {cause}. Repair or remove it.", cause
            ) from None


@lru_cache(maxsize=8)
def _read_labels_file(file: InputFile) -> dict[str, list[str]]:
    labels_by_user = {}
    for line_number, line in enumerate(FileStream.from_file(file).read_text().splitlines(), 1):
        user, *labels = (field.strip() for field in line.split(":::"))
        if len(labels) == len(_LABEL_COLUMNS):
            labels_by_user[user] = labels
        elif line.strip():
            raise InputError(
                f"{file}, line {line_number}, is not user:::gender:::age:::E:::S:::A:::C:::O. Correct it."
            )
    return labels_by_user
