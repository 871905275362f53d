"""A clinic's table, saved in the ways that people and spreadsheets save it."""

import csv
import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from retlab.data.labels import tables
from retlab.errors import UserError
from retlab.io.storage import Location
from support.datasets import labelling_of, touch

HEADER = ["image", "patient", "grade", "finding", "ratio", "referred", "split"]
ROWS = [
    ["007.jpg", "12", 0, "None", 0.25, "no", "train"],
    ["008.jpg", "12", 1, "None", 0.5, "no", "train"],
    ["009.jpg", "13", 2, "Sjögren", 0.75, "yes", "val"],
    ["010.jpg", "14", "", "glaucoma", 1.25, "", "test"],
    ["011.jpg", "15", 3, "glaucoma", 0.3, "yes", "test"],
    ["012.jpg", "15", 3, "glaucoma", 0.35, "yes", "test"],
]
NAMES = [row[0] for row in ROWS]
LABELS = ("grade", "finding", "ratio", "referred")
EXPECTED = {
    "split": ["train", "train", "val", "test", "test", "test"],
    "patient": ["12", "12", "13", "14", "15", "15"],
    "eye": [None] * 6,
    "grade": [0, 1, 2, None, 3, 3],
    "finding": ["None", "None", "Sjögren", "glaucoma", "glaucoma", "glaucoma"],
    "ratio": [0.25, 0.5, 0.75, 1.25, 0.3, 0.35],
    "referred": [0, 0, 1, None, 1, 1],
}


def text(rows=(HEADER, *ROWS), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return buffer.getvalue()


def changed(column, change, only=None):
    place = HEADER.index(column)
    return [HEADER] + [
        [*row[:place], change(row[place]) if only in (None, number) else row[place], *row[place + 1 :]]
        for number, row in enumerate(ROWS)
    ]


def workbook(rows=(HEADER, *ROWS), edit=lambda sheet: None):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append([None if cell == "" else cell for cell in row])
    edit(book.active)
    book.save(buffer)
    return buffer.getvalue()


def old_workbook():
    book, buffer = xlwt.Workbook(), io.BytesIO()
    sheet = book.add_sheet("labels")
    for number, row in enumerate([HEADER, *ROWS]):
        for column, cell in enumerate(row):
            sheet.write(number, column, cell)
    book.save(buffer)
    return buffer.getvalue()


def parquet():
    buffer = io.BytesIO()
    columns = EXPECTED | {"image": [row[0] for row in ROWS], "grade": [0.0, 1, 2, float("nan"), 3, 3]}
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def decimal_comma(value):
    return str(value).replace(".", ",")


SAME = {
    "plain": text(),
    "tabs": text(delimiter="\t"),
    "semicolons and decimal commas": text(changed("ratio", decimal_comma), delimiter=";"),
    "quoted decimal commas": text(changed("ratio", decimal_comma)),
    "spaces": text(delimiter=" ", quoting=csv.QUOTE_ALL),
    "a separator hint": "sep=|\n" + text(delimiter="|"),
    "a byte-order mark": text(lineterminator="\r\n").encode("utf-8-sig"),
    "UTF-16": text(delimiter="\t").encode("utf-16"),
    "UTF-16 with no mark": text().encode("utf-16-le"),
    "Windows-1252": text().encode("cp1252"),
    "an old Mac": text(lineterminator="\r").encode("mac-roman"),
    "a decomposed accent": text().replace("ö", "o\u0308"),
    "a NUL after a text": text().replace("val", "val\0"),
    "full-width letters": text().replace("val", "ｖａｌ"),
    "title rows": "Eye clinic export\nExported:,2024-03-01\n\n" + text(),
    "two header rows": text([["ids", "ids", "DR", "DR", "disc", "outcome", "use"], HEADER, *ROWS]),
    "empty rows and columns": text([[], *(["", *row, "", ""] for row in [HEADER, *ROWS]), [""] * 9]),
    "a repeated header": text([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "a repeated row": text([HEADER, *ROWS, ROWS[0]]),
    "a note of several lines": text([[*HEADER, "notes"], *([*row, "seen,\na, b, c, d, e, f, g, h"] for row in ROWS)]),
    "a space after a quotation mark": text().replace("None", '"None" '),
    "R's row names": text([HEADER, *([number, *row] for number, row in enumerate(ROWS, 1))]),
    "stray spaces": text().replace(",", "\u00a0, ").replace("\n", " \u200b\n"),
    "capital headers": text([[title.upper() for title in HEADER], *ROWS]),
    "one capital label": text(changed("finding", str.upper, only=3)),
    "TRUE and FALSE": text().replace("yes", "TRUE").replace(",no,", ",False,"),
    "names with no extension": text().replace(".jpg", ""),
    "capital extensions": text().replace(".jpg", ".JPG"),
    "names turned into numbers": text(changed("image", lambda name: float(name[:3]))),
    "names forced to text": text(changed("image", lambda name: f'="{name[:3]}"')),
    "Windows paths": text(changed("image", lambda name: rf"C:\Users\me\Fundus photos\{name}")),
    "patients turned into floats": text(changed("patient", float)),
    "grades turned into floats": text(changed("grade", lambda grade: (grade != "" and float(grade)) or grade)),
    "percentages": text(changed("ratio", lambda ratio: f"{ratio:.0%}")),
    "list cells": text(changed("finding", lambda finding: f"['{finding}']")),
    "other names for splits": text().replace("train", "Training").replace("val", "Validation set"),
    "xlsx": workbook(),
    "xlsx with a title and a cover sheet": workbook(
        [["Eye clinic"], [], HEADER, *ROWS], lambda sheet: sheet.parent.create_sheet("About", 0).append(["Read me"])
    ),
    "xlsx with a merged patient": workbook(edit=lambda sheet: sheet.merge_cells("B2:B3")),
    "xls": old_workbook(),
    "Parquet": parquet(),
}
REFUSED = {
    "a word among numbers": (text(changed("grade", lambda _: "ungradable", only=1)), "row 3.*--missing 'ungradable'"),
    "None among numbers": (text(changed("grade", lambda _: "None", only=0)), "row 2.*--missing 'None'"),
    "a thousand or a one": (text(changed("ratio", lambda _: "1,250")), "decimal or thousands"),
    "an unquoted comma": (text().replace("0.5", "0,5"), "row 3 has 8 cells"),
    "an unclosed quote": (text().replace("Sjögren", '"Sjögren'), "line 4: a quotation mark"),
    "an unknown split": (text().replace("val", "fold2"), "'fold2'.*isn't train, val or test"),
    "a rounded patient ID": (text(changed("patient", lambda _: "1.23457E+11")), "lost digits"),
    "a column twice": (text([[*HEADER, "grade"], *([*row, 9] for row in ROWS)]), "two different columns"),
    "a missing column": (text().replace("grade", "grades"), "Did you mean 'grades'"),
    "no header": (text(ROWS), "Add a row of column names"),
    "no header, and the first photograph absent": (text(ROWS).replace("007", "099"), "Add a row of column names"),
    "no header, and spaces": ("007.jpg 0\n008.jpg 1\n", "Add a row of column names"),
    "only a header": (text([HEADER]), "no rows"),
    "an empty file": ("", "no rows"),
    "other photographs": (text().replace("0", "x"), "names a photograph"),
    "a cut workbook": (workbook()[:900], "damaged"),
    "not a table": (bytes(range(256)), "isn't a table"),
    "a cell at the far corner": (workbook(edit=lambda sheet: sheet.cell(1048576, 16384, "x")), "XFD1048576"),
}


@pytest.fixture
def read(tmp_path):
    def with_table(content, photographs=NAMES, **options):
        (tmp_path / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return labelling_of(touch(tmp_path / "photos", *photographs), tmp_path / "labels.csv", **options)

    return with_table


@pytest.mark.parametrize("variant", SAME)
def test_a_variant_gives_the_clean_files_result(read, variant):
    labelling = read(SAME[variant], labels=LABELS)
    assert labelling.columns == EXPECTED
    assert [task.kind for task in labelling.tasks] == ["ordinal", "multiclass", "regression", "binary"]
    assert labelling.problems == []


@pytest.mark.parametrize("variant", REFUSED)
def test_an_ambiguous_or_broken_table_is_explained(read, variant):
    content, message = REFUSED[variant]
    with pytest.raises(UserError, match=message):
        read(content, labels=LABELS)


def test_na_is_never_dropped_in_silence(read):
    among_words = read(text(changed("finding", lambda _: "NA", only=0)), labels=LABELS)
    assert among_words.columns["finding"][:2] == ["NA", "None"]
    assert "--missing 'NA'" in among_words.notes[-1]
    among_numbers = read(text(changed("grade", lambda _: "NA", only=0)), labels=LABELS)
    assert among_numbers.columns["grade"][:2] == [None, 1]
    assert "count as no label" in among_numbers.notes[-1]
    assert read(text(), labels=LABELS, missing=("none",)).columns["finding"][:2] == [None, None]


def test_without_label_the_repeated_columns_are_taken_and_names_left_behind(read):
    rows = [["Name", "remarks", *HEADER], *(["Ann", "checked", *row] for row in ROWS)]
    labelling = read(text([["Group", *"abcdefgh"], *rows]))
    assert [task.name for task in labelling.tasks] == ["grade", "finding", "referred"]
    assert "Name, remarks, ratio" in labelling.notes[0]


def test_lists_of_several_findings_are_multi_label_and_never_run(read, tmp_path):
    cells = ["['a', 'b']", "[]", "", '["B"]', "[b]", f"[__import__('os').mkdir('{tmp_path}/ran')]"]
    labelling = read(text([["image", "x"], *zip(NAMES, cells, strict=True)]))
    assert labelling.tasks[0].kind == "multilabel"
    assert labelling.columns["x:b"] == [1, 0, None, 1, 1, 0]
    assert not (tmp_path / "ran").exists()


def test_rows_that_disagree_leave_no_label(read):
    labelling = read(
        text([HEADER, *ROWS, ["007.jpg", "12", 4, *ROWS[0][3:]], ["099.jpg", *ROWS[0][1:]]]), labels=LABELS
    )
    assert labelling.columns["grade"][0] is None
    assert [problem[:2] for problem in labelling.problems] == [
        ("099.jpg", "no-image"),
        ("007.jpg", "conflicting-labels"),
    ]


@pytest.mark.parametrize("word", ["not measured", "-99x", "k.A."])
def test_a_word_among_numbers_is_refused_however_often_it_stands(read, word):
    content = text([["image", "iop"], *zip(NAMES, [word] * 4 + [14.5, 21], strict=True)])
    with pytest.raises(UserError, match=f"--missing '{word}'"):
        read(content)
    assert read(content, missing=(word.upper(),)).columns["iop"] == [None] * 4 + [14.5, 21]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["14 mmHg", "15.5mmHg", "16"], [14, 15.5, 16]),
        (["-2.5 D", "+1D", "0"], [-2.5, 1, 0]),
        (["6.5%", "0", "7 %"], [0.065, 0, 0.07]),
        (["6.5%", "6.5", "7"], "another scale"),
        (["25%", "0.3", "0.4"], "another scale"),
        (["6.5%", "48 mmol/mol", "53 mmol/mol"], "another scale"),
        (["1.2 mm", "900 µm", "950 µm"], "another scale"),
        (["yes", "no", "not graded"], "--missing 'not graded'"),
        (["['a', 'b']", "a", "[]"], "isn't a list"),
        (["0 none", "1 mild", "2 severe"], ["0 none", "1 mild", "2 severe"]),
        (["no", "no", "mild"], ["no", "no", "mild"]),
        (["4th", "5th", "1a"], ["4th", "5th", "1a"]),
        (["No DR", "no_dr.", "No DR"], ["No DR"] * 3),
    ],
    ids=str,
)
def test_a_column_has_one_scale(read, cells, expected):
    content = text([["image", "x"], *zip(NAMES, cells, strict=False)])
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read(content)
    else:
        assert read(content).columns["x"][:3] == expected


def test_percentages_that_a_workbook_stored_as_shares_are_reported(read):
    labelling = read(workbook([["image", "hba1c"], *zip(NAMES, [0.065, 6.5, 0.054, 8.2], strict=False)]))
    assert [problem.problem for problem in labelling.problems] == ["two-scales"]


def test_missing_applies_to_every_column_and_a_kept_mixture_is_noted(read):
    content = "image,patient,dr,age\n007,9,9.0,61\n008,lost,1,lost\n009,3,0,9"
    columns = read(content, labels=("dr",), keep=("age",), missing=("Lost", "9")).columns
    assert [columns[name][:3] for name in ("patient", "dr", "age")] == [
        ["9", None, "3"],
        [None, 1, 0],
        [61, None, None],
    ]
    assert "'age' is kept as text" in read(content, labels=("dr",), keep=("age",)).notes[-1]


def test_a_column_of_empty_lists_makes_no_task(read):
    labelling = read("image,dr,findings\n007,0,[]\n008,1,{}\n009,1,")
    assert [task.name for task in labelling.tasks] == ["dr"]


@pytest.mark.parametrize(
    "mark", ['"', '""""', "''", "〃", "”", "„", '-"-', "Ditto", "do.", "idem", "same as above", "同上"]
)
@pytest.mark.parametrize("separator", ",;\t")
def test_a_ditto_mark_is_the_cell_above(read, mark, separator):
    content = f"image,patient,dr\n007,A1,0\n008,{mark},{mark}\n009,A2,2\n010,{mark},3\n011,{mark},{mark}\n"
    columns = read(content.replace(",", separator), labels=("dr",)).columns
    assert (columns["patient"][:5], columns["dr"][:5]) == (["A1"] * 2 + ["A2"] * 3, [0, 0, 2, 3, 3])


@pytest.mark.parametrize(
    "rows", ['008,",1\n009,A2,2\n010,",3', '008,","1"', '008,","\n009,A2,2', '008,"A1,1\n009,A2,2\n010,A2",3'], ids=repr
)
def test_quotation_marks_that_would_swallow_cells_are_refused(read, rows):
    with pytest.raises(UserError, match="line 3: a quotation mark"):
        read(f'image,patient,dr\n007,"A1",0\n{rows}')


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("青光眼，疑似病例", "gb18030"), ("подозрение на глаукому", "cp1251"), ("sévère", "cp1252"), ("não", "cp1252")],
)
def test_other_languages_are_read_in_their_legacy_encodings(read, word, encoding):
    labelling = read(text(changed("finding", lambda _: word)).encode(encoding), labels=LABELS)
    assert labelling.columns["finding"][0] == word.replace("，", ",")


def test_tables_past_the_limits_are_refused(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELLS", 20)
    for content in (text(), parquet(), "image,dr\n" + "007,1\n" * 10, "image\r" * 21):
        with pytest.raises(UserError, match="limit of 20 cells"):
            read(content)
    monkeypatch.setattr(tables, "MAX_BYTES", 20)
    with pytest.raises(UserError, match="larger than the limit"):
        read(text())


CELLS = st.text("ab1é ,;\t\"'", min_size=1, max_size=6).map(lambda cell: f"x{cell}y")


@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=2, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_quoted_cells_come_back(tmp_path_factory, rows, separator, encoding):
    file = Location.of(tmp_path_factory.getbasetemp() / "any.csv")
    file.write_bytes(text([HEADER[:3], *rows], delimiter=separator, quoting=csv.QUOTE_ALL).encode(encoding))
    assert [row for _, row in tables.read_grids(file)[0].rows[1:]] == [
        [" ".join(c.split()) for c in row] for row in rows
    ]
