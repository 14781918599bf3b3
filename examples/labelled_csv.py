"""Read texts and their labels from a CSV file, as people and spreadsheets save one.

Run on a file, it prints what it read.
"""

import argparse
import codecs
import csv
import io
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

TEXT_COLUMNS = ("text", "sentence", "question", "utterance", "message")
LABEL_COLUMNS = ("label", "category", "intent", "class")

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 30

_ENCODING_HELP = "such as cp1252 or shift_jis (default: UTF-8, UTF-16 or UTF-32)"
# A byte-order mark, or a first character that is ASCII, tells these apart.
_UNICODE_STARTS = {
    "utf-8": rb"\xef\xbb\xbf",
    "utf-32-le": rb"\xff\xfe\0\0|[\t-~]\0\0\0",
    "utf-32-be": rb"\0\0\xfe\xff|\0\0\0[\t-~]",
    "utf-16-le": rb"\xff\xfe|[\t-~]\0",
    "utf-16-be": rb"\xfe\xff|\0[\t-~]",
}
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Zero bytes, and the escapes of ISO 2022, whose bytes are otherwise ASCII.
_NOT_TEXT = re.compile(r"\0|\x1b[$(]")
# What Latin-1 makes of Windows' quotes and euro sign.
_CONTROLS = re.compile(r"[\x80-\x9f]")


class CsvError(ValueError):
    pass


def read_labelled(
    path: Path,
    text_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
) -> list[tuple[str, str]]:
    """Each row's (text, label). What cannot be read with certainty raises `CsvError`."""
    lines = io.StringIO(_decoded(path, encoding), newline=None).readlines()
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


def _decoded(path: Path, given: str | None) -> str:
    """The file's text. Older encodings cannot be told apart, so none is ever guessed."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CsvError(f"cannot read {path}: {error.strerror}.") from error
    if data.startswith(_WORKBOOK_STARTS):
        raise CsvError(f"{path} is a workbook or an archive. Save it as CSV in UTF-8.")
    evident = (name for name, start in _UNICODE_STARTS.items() if re.match(start, data))
    try:
        named = codecs.lookup(given or "utf-8").name
        encoding = next(evident, named)
        text = data.decode(encoding)
    except LookupError as error:
        raise CsvError(
            f"there is no text encoding {given!r}. Give one {_ENCODING_HELP}."
        ) from error
    except UnicodeDecodeError as error:
        raise _undecodable(path, data, encoding, error.start) from error

    is_unicode = encoding.startswith("utf")
    if not is_unicode:
        _refuse_utf8(path, data, encoding, one_byte_each=len(text) == len(data))
    if found := _NOT_TEXT.search(text) or (not is_unicode and _CONTROLS.search(text)):
        raise CsvError(
            f"{path}, line {_line_after(text[: found.start()])} has the control character "
            f"{found[0][0]!r}, so it is not text in the {encoding} encoding. Name its own with "
            "--encoding, or save it as CSV in UTF-8."
        )
    # Files that were joined end to end have a byte-order mark at each seam.
    return text.replace("\ufeff", "").rstrip("\x1a")


def _undecodable(path: Path, data: bytes, encoding: str, at: int) -> CsvError:
    line = _line_after(data[:at].decode(encoding, "replace"))
    problem = f"{path}, line {line} is not in the {encoding} encoding (byte {data[at]:#04x})"
    if encoding == "utf-8" and (other := _first_utf8_line(data)):
        return CsvError(
            f"{problem}, but line {other} is: the file mixes encodings or is cut short. Type that "
            "line again, and save the file as UTF-8."
        )
    return CsvError(
        f"{problem}, and its bytes do not tell which it is in. Name that with --encoding, such as "
        "cp1252 (Western Windows), cp1251 (Cyrillic), mac_roman or shift_jis, or save it as UTF-8."
    )


def _refuse_utf8(path: Path, data: bytes, encoding: str, *, one_byte_each: bool) -> None:
    """Raise if `encoding` would garble text that is really UTF-8."""
    line = _first_utf8_line(data)
    # One line of Chinese or Japanese may be valid UTF-8 by chance.
    if line and (one_byte_each or _is_utf8(data)):
        raise CsvError(
            f"{path}, line {line} is UTF-8, which the {encoding} encoding would garble. Leave "
            "--encoding out or, if the file mixes encodings, save all of it as UTF-8."
        )


def _first_utf8_line(data: bytes) -> int | None:
    """The first line whose bytes are UTF-8 beyond chance."""
    whole = _is_utf8(data)
    for number, line in enumerate(data.splitlines(), 1):
        if not line.isascii() and _is_utf8(line):
            # By chance, a line of an older encoding gives one character of a rare script.
            unusual = [character for character in line.decode() if not character.isascii()]
            first = unusual[0]
            if whole or len(unusual) > 1 or first <= "\xff" or first >= "\u2000":
                return number
    return None


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _line_after(text: str) -> int:
    return len(re.findall(r"\r\n?|\n", text)) + 1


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


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags for `read_labelled`'s options."""
    parser.add_argument("--text-column")
    parser.add_argument("--label-column")
    parser.add_argument("--encoding", help=_ENCODING_HELP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    add_options(parser)
    options = parser.parse_args()
    try:
        rows = read_labelled(
            options.csv, options.text_column, options.label_column, options.encoding
        )
    except CsvError as error:
        sys.exit(str(error))
    sys.stdout.reconfigure(encoding="utf-8")
    for row in rows:
        print(*row, sep="\t")


if __name__ == "__main__":
    main()
