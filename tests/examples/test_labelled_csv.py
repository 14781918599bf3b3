"""The CSV reader gives the clean file's rows, or a message that names the cause."""

import pytest

from examples.labelled_csv import CsvError, read_labelled

CLEAN = 'text,label\n"Hello, where is my card?",card\nA fee of €5 at the café,fee\n'
ROWS = [("Hello, where is my card?", "card"), ("A fee of €5 at the café", "fee")]


def separated(mark):
    return "".join(f"{text}{mark}{label}\n" for text, label in [("text", "label"), *ROWS])


def read(tmp_path, content, *columns):
    path = tmp_path / "rows.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_labelled(path, *columns)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *map(separated, ";\t|"),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        *(CLEAN.encode(f"utf-{bits}-{end}") for bits in (16, 32) for end in ("le", "be")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n,\n", ",\n")),
        CLEAN.replace("text,label", ' "Text", CATEGORY '),
        CLEAN.replace("where is", "where\nis"),
        CLEAN.replace("card\n", "card \ntext,label\n"),
        'Questions, by "label\n\n' + CLEAN,
        "sep=;\nExport of May;\n" + separated(";"),
        ",label,text\n" + "".join(f'7,{label},"{text}"\n' for text, label in ROWS),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, content):
    assert read(tmp_path, content) == ROWS


def test_columns_can_be_named(tmp_path):
    assert read(tmp_path, CLEAN.replace("text,label", "Frage,Thema"), "frage", "Thema") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "no rows"),
        (CLEAN.removeprefix("text,label\n"), "needs a header"),
        (CLEAN.replace('"', ""), "line 2 has more cells"),
        (CLEAN.replace('?"', "?"), "line 2 has a stray or unclosed quote"),
        (CLEAN + "2 rows in all\n", "line 4 has no label"),
        (CLEAN + ",fee\n", "line 4 has no text"),
        (CLEAN + "Why?,Fee\n", "'Fee'.*'fee'"),
        ("text,label,category\na,b,c\n", "'label' and 'category'"),
        (b"PK\x03\x04\x14\x00", "workbook"),
        (b"text,label\n\x81,a\n", "encoding"),
        (CLEAN.encode() + "thé,b\n".encode("cp1252"), "line 4 is not.*line 3 is.*mixes"),
        (CLEAN.encode("utf-16")[:-1], "line 3 is not in the utf-16"),
    ],
)
def test_what_is_uncertain_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(CsvError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("A fee of €5 at the café", "cp1252"),
        ("„Gruß“", "cp1252"),
        ("карта", "cp1251"),
        ("карта", "koi8_r"),
        ("účet", "cp1250"),
        ("país", "mac_roman"),
        ("Gebühr", "cp850"),
        ("カード", "shift_jis"),
        ("カード", "iso2022_jp"),
        ("银行卡", "gbk"),
    ],
)
def test_an_older_encoding_is_never_guessed_and_is_read_when_named(tmp_path, text, encoding):
    content = f"text,label\n{text},a\n".encode(encoding)
    with pytest.raises(CsvError, match=r"line 2 .*--encoding"):
        read(tmp_path, content)
    assert read(tmp_path, content, None, None, encoding) == [(text, "a")]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (CLEAN, "cp1252", "line 3 is UTF-8"),
        ("text,label\ncafé,a\n", "gbk", "line 2 is UTF-8"),
        (CLEAN.encode() + "thé,b\n".encode("cp1252"), "cp1252", "line 3 is UTF-8"),
        (CLEAN.encode("cp1252"), "latin-1", "line 3 has the control character"),
        (CLEAN.encode("cp1252"), "ascii", "line 3 is not in the ascii"),
        (CLEAN, "klingon", "no text encoding"),
        (CLEAN, "hex", "no text encoding"),
    ],
)
def test_a_named_encoding_that_would_garble_is_refused(tmp_path, content, encoding, message):
    with pytest.raises(CsvError, match=message):
        read(tmp_path, content, None, None, encoding)


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_outranks_the_named_encoding(tmp_path, marked):
    assert read(tmp_path, CLEAN.encode(marked), None, None, "cp1252") == ROWS
