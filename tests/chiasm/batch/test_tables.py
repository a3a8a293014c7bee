"""Tables as a job's input: however one was saved, it gives the same inputs or names the cause."""

import datetime

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from chiasm.batch.inputs import Columns, Input
from chiasm.batch.sources import open_inputs
from chiasm.core.errors import FatalError

CLEAN = 'id,image,name,day\n007,a.png,"Tasse, groß",2024-02-01\n8,猫.png,12,2024-02-02\n'
COLUMNS = Columns('Is it {Name}? {"day": "{day}"} {other}', keep=("name",))
EXPECTED = [
    Input(
        name,
        {"images": [picture], "prompt": f'Is it {what}? {{"day": "{day}"}} {{other}}'},
        kept={"name": what},
    )
    for name, picture, what, day in [
        ("007", "a.png", "Tasse, groß", "2024-02-01"),
        ("8", "猫.png", "12", "2024-02-02"),
    ]
]


def read(path, content=None, columns=COLUMNS):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(open_inputs(path, columns))


def delimited(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"Tasse{delimiter}", "Tasse,")


SAVED = {
    "clean": CLEAN,
    "semicolons": delimited(";").replace('"', ""),
    "tabs in UTF-16": delimited("\t").encode("utf-16"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "a separator line": "sep=;\n" + delimited(";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "a title": "Images,,,\nExported by shop, 2024\n\n" + CLEAN,
    "spaces and capitals": CLEAN.replace("id,image", " ID , Image ").replace('g,"', 'g, "'),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "joined by cat": CLEAN.replace("\n8", "\n\ufeffid,image,name,day\n8"),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_way_a_csv_file_was_saved_changes_nothing(tmp_path, way):
    assert read(tmp_path / "in.CSV", SAVED[way]) == EXPECTED


def test_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Products")
    for row in (["Catalogue"], [], [None, "ID", "Image", "Name", "Day"]):
        sheet.append(row)
    sheet.append([None, 7, "a.png", "Tasse, groß", datetime.date(2024, 2, 1)])
    sheet.append([])
    sheet.append([None, 8, "猫.png", 12.0, datetime.datetime(2024, 2, 2)])
    sheet["B4"].number_format = "000"
    workbook.save(tmp_path / "in.xlsx")
    source = open_inputs(tmp_path / "in.xlsx", COLUMNS)
    assert list(source) == EXPECTED
    assert [warning[:24] for warning in source.warnings()] == [
        "{other} in --prompt name",
        "Reading the sheet 'Produ",
    ]


def parquet(folder, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "in.parquet")
    return folder / "in.parquet"


def test_a_parquet_file(tmp_path):
    days = [datetime.date(2024, 2, day) for day in (1, 2)]
    columns = {"Image": ["a.png", "猫.png"], "name": ["Tasse, groß", "12"], "unused": [1, 2]}
    assert read(parquet(tmp_path, id=["007", "8"], day=days, **columns)) == EXPECTED


@pytest.mark.parametrize(
    ("cell", "pictures"),
    [
        (b"file", [b"file"]),
        ({"bytes": b"file", "path": "a.png"}, [b"file"]),
        ({"bytes": None, "path": "a.png"}, ["a.png"]),
        ([{"bytes": b"one", "path": None}, {"bytes": b"two", "path": None}], [b"one", b"two"]),
    ],
)
def test_pictures_inside_a_parquet_file(tmp_path, cell, pictures):
    full, empty = read(parquet(tmp_path, id=[1, 2], image=[cell, None]), columns=Columns("?"))
    assert (full.id, full.fields["images"]) == ("1", pictures)
    assert empty.problem == "Row 3: its image cell is empty."


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ("image;name\na.png;red, image\n", {"images": ["a.png"], "prompt": "red, image"}),
        ("name,kind\nMug,image\n", {"images": [], "prompt": "Mug"}),
        ("Name,Shop\nimage,name,kind\na.png,Mug,x\n", {"images": ["a.png"], "prompt": "Mug"}),
    ],
)
def test_a_row_that_only_looks_like_the_header(tmp_path, content, fields):
    assert read(tmp_path / "in.csv", content, Columns("{name}")) == [Input(1, fields)]


def test_tables_of_one_column_or_without_pictures(tmp_path):
    path = tmp_path / "in.csv"
    assert read(path, "image\na,b.png\n", Columns("?")) == [
        Input(1, {"images": ["a,b.png"], "prompt": "?"})
    ]
    for prompt, expected in [(None, "Hi"), ("Other", "Hi"), ("Say {prompt}", "Say Hi")]:
        (found,) = read(path, "prompt,note\nHi,x\n", Columns(prompt))
        assert found.fields == {"images": [], "prompt": expected}
    (found,) = read(path, '{"prompt": "JSON lines, despite the name"}', Columns())
    assert found.fields["prompt"] == "JSON lines, despite the name"


@pytest.mark.parametrize(
    ("row", "name", "problem"),
    [
        (b"x,,n,d", "x", "its image cell is empty"),
        (b"x", "x", "its image cell is empty"),
        (b",a.png,n,d", "row 4", "its id is empty"),
        (b"007,a.png,n,d", "row 4", "row 2 has the id '007'"),
        (b"x,a.png,Tasse, klein,d", "x", "more cells than the header"),
        (b"x,a.png,gro\xdf,d", "x", "not UTF-8"),
    ],
)
def test_a_bad_row_fails_alone(tmp_path, row, name, problem):
    *good, bad = read(tmp_path / "in.csv", CLEAN.encode() + row)
    assert (good, bad.id) == (EXPECTED, name)
    assert bad.problem.startswith("Row 4: ") and problem in bad.problem


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("in.csv", "sku,photo\n1,a\n", Columns("?"), "--image-column.*'sku', 'photo'"),
        ("in.csv", CLEAN, Columns("?", id="sku"), "no column 'sku'.*'id', 'image'"),
        ("in.csv", CLEAN, Columns("?", keep=("size",)), "no column 'size'"),
        ("in.csv", CLEAN, Columns(), "--prompt"),
        ("in.csv", "image,Image\na,b\n", Columns("?"), "more than one column named 'image'"),
        ("in.csv", 'id,image\n1,"a\n2,b\n', Columns("?"), "Row 2 .* unclosed quote"),
        ("in.xlsx", CLEAN, Columns("?"), "as an XLSX workbook"),
        ("in.parquet", CLEAN, Columns("?"), "as a Parquet file"),
        ("in.xls", "", Columns("?"), "Save it as XLSX or CSV"),
    ],
)
def test_a_table_that_cannot_be_read_is_named(tmp_path, name, content, columns, message):
    with pytest.raises(FatalError, match=message):
        read(tmp_path / name, content, columns)
