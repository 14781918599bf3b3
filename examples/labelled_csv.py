"""Read texts and their labels from a CSV file, as people and spreadsheets save one.

Run on a file, it prints what it read.
"""

import codecs
import csv
import io
import itertools
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

TEXT_COLUMNS = ("text", "sentence", "question", "utterance", "message")
LABEL_COLUMNS = ("label", "category", "intent", "class")

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 30


class CsvError(ValueError):
    pass


def read_labelled(
    path: Path, text_column: str | None = None, label_column: str | None = None
) -> list[tuple[str, str]]:
    """Each row's (text, label). What cannot be read with certainty raises `CsvError`."""
    lines = io.StringIO(_decoded(path), newline=None).readlines()
    wanted = [
        [_clean(given).casefold()] if given else usual
        for given, usual in ((text_column, TEXT_COLUMNS), (label_column, LABEL_COLUMNS))
    ]
    start, separator, header = _find_header(path, lines, wanted)
    text_at, label_at = (_column(path, header, names) for names in wanted)

    rows: list[tuple[str, str]] = []
    spellings: dict[str, str] = {}
    for line, cells in _records(path, lines, start + 1, separator):
        where = f"{path}, line {line}"
        cells += [""] * (len(header) - len(cells))
        if not any(cells) or [cell.casefold() for cell in cells] == header:
            continue
        named = max(i for i, name in enumerate(header) if name) + 1
        if any(cells[named:]):
            raise CsvError(
                f"{where} has more cells than the header has columns. Put double quotes around a "
                f"text that contains {separator!r}."
            )
        text, label = cells[text_at], cells[label_at]
        if not text or not label:
            raise CsvError(
                f"{where} has no {'label' if text else 'text'}: {lines[line - 1].strip()!r}. "
                "Fill it in, or delete the line."
            )
        if spellings.setdefault(label.casefold(), label) != label:
            raise CsvError(
                f"{where} has the label {label!r}, and an earlier line has "
                f"{spellings[label.casefold()]!r}. Spell each label one way."
            )
        rows.append((text, label))
    if not rows:
        raise CsvError(f"{path} has a header but no rows.")
    return rows


def _decoded(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CsvError(f"cannot read {path}: {error.strerror}.") from error
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data or data.startswith(b"PK\x03\x04"):
        raise CsvError(f"{path} holds zero bytes, as a workbook does. Save it as CSV in UTF-8.")
    else:
        encodings = ["utf-8", "cp1252"]
    for encoding in encodings:
        try:
            # Files that were joined end to end have a byte-order mark at each seam.
            return data.decode(encoding).replace("\ufeff", "").rstrip("\x1a")
        except UnicodeDecodeError:
            continue
    raise CsvError(f"{path} is not in the {' or '.join(encodings)} encoding. Save it as UTF-8.")


def _clean(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def _find_header(
    path: Path, lines: list[str], wanted: Sequence[Sequence[str]]
) -> tuple[int, str, list[str]]:
    """The first line that some separator splits into the wanted columns, after any title."""
    for start, separator in itertools.product(range(_LINES_BEFORE_HEADER), _SEPARATORS):
        for cells in csv.reader(
            lines[start : start + 1], delimiter=separator, skipinitialspace=True
        ):
            header = [_clean(cell).casefold() for cell in cells]
            if all(set(names) & set(header) for names in wanted):
                return start, separator, header
    first = next((line.strip()[:80] for line in lines if line.strip()), None)
    if first is None:
        raise CsvError(f"{path} is empty.")
    raise CsvError(
        f"{path} needs a header with a text column ({', '.join(wanted[0])}) and a label column "
        f"({', '.join(wanted[1])}), separated by a comma, semicolon, tab or bar, but starts with "
        f"{first!r}. Add a header, or name the columns with --text-column and --label-column."
    )


def _column(path: Path, header: list[str], names: Sequence[str]) -> int:
    found = [name for name in header if name in names]
    if len(found) > 1:
        raise CsvError(
            f"{path} has the columns {' and '.join(map(repr, found))}, and either could be meant. "
            "Rename one, or choose with --text-column or --label-column."
        )
    return header.index(found[0])


def _records(
    path: Path, lines: list[str], start: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line number and cells."""
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, [_clean(cell) for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise CsvError(
            f"{path}, line {line} has a stray or unclosed quote ({error}). Put the whole text in "
            'double quotes, and write each quote inside it as "".'
        ) from error


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")
    try:
        for row in read_labelled(Path(sys.argv[1])):
            print(*row, sep="\t")
    except CsvError as error:
        sys.exit(str(error))
