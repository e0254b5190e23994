"""The parser of users' own dictionaries, in LIWC's `.dic` and `.dicx` formats."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from ray_persona.errors import InputError
from ray_persona.models.lexicon.terms import can_match_token, normalize_term
from ray_persona.storage.location import Location

MAX_BYTES = 16 * 2**20
MAX_CATEGORIES = 500

TRIGNET_CATEGORIES = (
    *("function", "affect", "social", "cogproc", "percept", "bio", "drives", "relativ", "informal"),
    *("work", "leisure", "home", "money", "relig", "death"),
)
_LIWC_2007_ALIASES = {"funct": "function", "cogmech": "cogproc"}

_ENCRYPTION_HINT = "LIWC's recent English dictionaries are encrypted, and only LIWC itself can read them."
_DICX_HEADER_PATTERN = re.compile(r'[ ,;\t|]*"?DicTerm"? *([,;\t|])', re.IGNORECASE)
_ID_PATTERN = re.compile(r"[0-9]{1,9}")
_WEIGHT_PATTERN = re.compile(r"[-+]?([0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:e[-+]?[0-9]+)?", re.IGNORECASE)

_Entry = tuple[str, list[str] | None]  # a term and its category names; None if absent or context-dependent


def read_dictionary(
    file: Location, *, all_categories: bool
) -> tuple[list[str], dict[str, tuple[int, ...]], int]:
    """Return the categories, each usable term's category indices, and the count of skipped entries."""
    try:
        names, entries = _parse_lines(_read_lines(file))
        categories, category_indices = _select_categories(names, all_categories)
        terms: dict[str, set[int]] = defaultdict(set)
        skipped_count = 0
        for raw_term, term_categories in entries:
            if term_categories is None or not can_match_token(term := normalize_term(raw_term)):
                skipped_count += 1
            else:
                # A term with no selected category stays, so that no stem matches its word.
                terms[term].update(
                    category_indices[name] for name in term_categories if name in category_indices
                )
        if not any(terms.values()):
            raise InputError("it has no single word or stem in any of its categories. Add at least one.")
    except InputError as error:
        raise InputError(f"Cannot use the dictionary {file}: {error}") from None
    return categories, {term: tuple(sorted(indices)) for term, indices in terms.items()}, skipped_count


def _read_lines(file: Location) -> list[str]:
    try:
        with file.open() as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError:
        raise InputError("it is not a readable file. Check the path of the .dic or .dicx file.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"it exceeds the limit of {MAX_BYTES // 2**20} MiB. Check the path.")
    try:
        return io.StringIO(content.decode("utf-8-sig"), newline=None).readlines()
    except UnicodeDecodeError:
        raise InputError(
            f"it is not UTF-8 text. If it is text, save it as UTF-8. {_ENCRYPTION_HINT}"
        ) from None


def _parse_lines(lines: list[str]) -> tuple[list[str], Iterator[_Entry]]:
    """Detect the format from the header, and return the category names and the entries."""
    for header_index, line in enumerate(lines):
        if line.strip() == "%":
            return _parse_dic(lines, header_index)
        if match := _DICX_HEADER_PATTERN.match(line):
            return _parse_dicx(lines, header_index, separator=match[1])
    raise InputError(
        "it has no header. A .dic lists its categories between two lines that contain only %, "
        f"and a .dicx starts with a DicTerm column. {_ENCRYPTION_HINT}"
    )


def _select_categories(names: list[str], all_categories: bool) -> tuple[list[str], dict[str, int]]:
    """Select TrigNet's categories, or all if it has none or `all_categories`. Also map names to indices."""
    short_names = {name: name.partition("\t")[0].partition(" (")[0].strip() for name in names}
    canonical_names = {
        name: _LIWC_2007_ALIASES.get(short_name.lower(), short_name.lower())
        for name, short_name in short_names.items()
    }
    present = set(canonical_names.values())
    selected = [category for category in TRIGNET_CATEGORIES if category in present]
    if selected and not all_categories:
        return selected, {
            name: selected.index(canonical_name)
            for name, canonical_name in canonical_names.items()
            if canonical_name in selected
        }
    if len(short_names) > MAX_CATEGORIES:
        raise InputError(
            f"it has {len(short_names)} categories, and the limit is {MAX_CATEGORIES}. Remove some."
        )
    # A gloss stays where two names differ only by it, as in "Care (virtue)" and "Care (vice)".
    counts = Counter(short_names.values())
    categories = [short_name if counts[short_name] == 1 else name for name, short_name in short_names.items()]
    return categories, {name: index for index, name in enumerate(short_names)}


def _parse_dic(lines: list[str], header_index: int) -> tuple[list[str], Iterator[_Entry]]:
    end = next((index for index in range(header_index + 1, len(lines)) if lines[index].strip() == "%"), None)
    if end is None:
        raise InputError("its header is not terminated. Add a line with only % after the categories.")
    names_by_id: dict[int, str] = {}
    for line_number, line in enumerate(lines[header_index + 1 : end], header_index + 2):
        fields = line.split(maxsplit=1)
        if not fields or not _ID_PATTERN.fullmatch(fields[0]):
            continue  # a heading over a group of categories
        if len(fields) == 1:
            raise InputError(f"line {line_number}: category {fields[0]} has no name. Add one after the id.")
        name = fields[1].strip()
        if names_by_id.setdefault(int(fields[0]), name) != name:
            raise InputError(
                f"line {line_number}: the id {fields[0]} is a duplicate. Give each category a unique id."
            )
    body = ((line_number, line.strip()) for line_number, line in enumerate(lines[end + 1 :], end + 2))
    return list(names_by_id.values()), (
        _parse_dic_entry(line, line_number, names_by_id)
        for line_number, line in body
        if line not in ("", "%")
    )


def _parse_dic_entry(line: str, line_number: int, names_by_id: dict[int, str]) -> _Entry:
    if "\t" in line:
        term, id_text = line.split("\t", 1)
        ids = id_text.split()
    else:
        fields = line.split()
        id_positions = (index for index in range(1, len(fields)) if _ID_PATTERN.fullmatch(fields[index]))
        term_end = next(id_positions, len(fields))
        term, ids = " ".join(fields[:term_end]), fields[term_end:]
    if not ids or any(marker in field for field in ids for marker in "(</"):  # a conditional entry
        return term, None
    for field in ids:
        if not _ID_PATTERN.fullmatch(field) or int(field) not in names_by_id:
            raise InputError(
                f"line {line_number}: {field[:40]!r} is not an id in the header. "
                "Correct it, or add that category."
            )
    return term.strip(), [names_by_id[int(field)] for field in ids]


def _parse_dicx(lines: list[str], header_index: int, separator: str) -> tuple[list[str], Iterator[_Entry]]:
    rows = _parse_csv_rows(lines, header_index, separator)
    _, header = next(rows)
    term_column = next(index for index, cell in enumerate(header) if cell)
    names = header[term_column + 1 :]
    entries = (
        _parse_dicx_entry(row[term_column:], line_number, names)
        for line_number, row in rows
        if any(row[term_column:])
    )
    return [name for name in names if name], entries


def _parse_csv_rows(lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(lines[start:], start + 1):
        # Parse each line separately, so that an unbalanced quote cannot consume the following entries.
        try:
            row = next(csv.reader([line.rstrip()], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise InputError(f"line {line_number} is not CSV ({error}). Check its quotes.") from None
        yield line_number, [cell.strip() for cell in row]


def _parse_dicx_entry(row: list[str], line_number: int, names: list[str]) -> _Entry:
    term_categories = []
    for column, cell in enumerate(row[1:]):
        if not cell:
            continue
        if column >= len(names) or not names[column]:
            raise InputError(
                f"line {line_number}: {cell[:40]!r} is in a column with no name. "
                "Name the column, or clear the cell."
            )
        weight = _WEIGHT_PATTERN.fullmatch(cell)
        if not weight and cell not in ("X", "x"):
            raise InputError(
                f"line {line_number}: {cell[:40]!r} under {names[column][:40]!r} is invalid. "
                "Use X, a weight or an empty cell."
            )
        if not weight or weight[1].strip("0.,"):  # an X, or a weight with a nonzero mantissa
            term_categories.append(names[column])
    return row[0], term_categories
