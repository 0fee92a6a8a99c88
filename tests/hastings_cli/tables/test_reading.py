import unicodedata
from datetime import datetime
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hastings_cli.tables.files import Dialect
from hastings_cli.tables.reading import read_new_rows, read_table
from ppl_models import design_matrix
from ppl_models.predictions import NewRows

CLEAN = """\
y,âge,net pay,town,note
1,36,1200.5,Zürich,a
0,20,-340.25,Genève,b
1,24,0.125,Zürich,c
"""
FORMULA = "y ~ âge + `net pay` + C(town)"
EXPECTED = {
    "y": [1, 0, 1],
    "âge": [36, 20, 24],
    "net pay": [1200.5, -340.25, 0.125],
    "town": ["Zürich", "Genève", "Zürich"],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(content, *formulas, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, formulas or ["y ~ x"], Dialect(**options))

    return read


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200"),
    "thousands spaces": EUROPEAN.replace("1200", "1\N{NO-BREAK SPACE}200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Windows": EUROPEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "old line ends": CLEAN.replace("\n", "\r"),
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,,\n"),
    "title": '"Pay" survey, by town, y\n\n' + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "stray spaces": CLEAN.replace(",", " , "),
    "spaces around quotes": CLEAN.replace("Zürich", ' "Zürich" '),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "letter case of names": CLEAN.replace("y,âge", "Y,Âge"),
    "junk in another column": CLEAN.replace(",a", ',"1,5\n#REF!"'),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_saved_forms_read_as_the_clean_file(read, content):
    table = read(content, FORMULA)
    assert table.frame.to_dict("list") == EXPECTED
    assert table.rows_dropped == 0


def test_spreadsheet_with_a_title_on_its_second_sheet(tmp_path):
    path, book = tmp_path / "table.XLSX", openpyxl.Workbook()
    book.active.append(["About this survey"])
    sheet = book.create_sheet("data")
    for row in [[], ["Pay survey"], list(EXPECTED), *zip(*EXPECTED.values(), strict=True)]:
        sheet.append([None, *row])
    book.save(path)
    with pytest.warns(UserWarning, match="sheet 'data'"):
        frame = read_table(path, [FORMULA], Dialect()).frame
    assert frame.to_dict("list") == EXPECTED
    assert list(frame.index) == [4, 5, 6]
    # The decimal mark is about text: it must not change the cells that hold numbers.
    assert read_table(path, [FORMULA], Dialect(",", "data")).frame.equals(frame)
    with pytest.raises(ValueError, match="no sheet 'nope'"):
        read_table(path, [FORMULA], Dialect(sheet="nope"))
    path.write_text(CLEAN)
    with pytest.raises(ValueError, match="as a spreadsheet"):
        read_table(path, [FORMULA], Dialect())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\ny,x\n1,2\n\n0,3O\n1,4\n", "'3O' in row 5, column 'x' is not a number"),
        ("y,x\n1,1_0\n0,3\n", "'1_0' in row 2"),
        ("y,x\n1,inf\n0,3\n", "'inf' in row 2"),
        ("y,x\n1,low\n0,low\n0,3\n", "'3' in row 4, column 'x' is a number among text"),
        ("y,x\n1,$5\n0,$7\n", r"'\$5' in row 2, column 'x' is not a number"),
        ("y,x\n" + "".join(f"1,{i} kg\n" for i in range(60)), "60 such values"),
        ("y;x\n1;1,5\n0;2.5\n", "'2.5' in row 3.*decimal point.*'1,5' in row 2"),
        ("y;x\n1;1,250\n0;2\n", "ambiguous: '1,250' in row 2, column 'x'.*--decimal"),
        ("y;x\n1;1.250\n0;2\n", "ambiguous: '1.250'"),
        ('y,x\n1,1.5\n0,"1,250"\n', "ambiguous: '1,250'"),
        ("y,x\n1,986\n0,1.026\n", "ambiguous: '1.026' in row 3"),
        ("id,y,x\na,1,2\nb,0,4\nMean:,1,3\n", "'Mean:' in row 4, column 'id' marks a summary"),
        ("id,y,x\na,1,2\nb,0,4\nAll in total,1,6\n", "in row 4, column 'id' marks a sum"),
        ("y,x\n7,10\n2,5\n4,3\n1,2\n", r"Row 2 holds the sum of the other rows in \['y', 'x'\]"),
        ("y,x\n1,2,5\n0,3\n", "Row 2 has 3 fields but the header has 2"),
        ("y,x,z\n1,2,3\n0,3\n", "Row 3 has 2 fields"),
        ('y,x,z\n1,2,"a\n0,3,b\n', "Row 2: a quotation mark"),
        ("y,xx,other\n1,2,3\n", "no column 'x'. Did you mean 'xx'"),
        ("y,x.1\n1,2\n", "Did you mean `x.1`, in backticks"),
        ("y,x,x\n1,2,3\n", "2 columns called 'x'"),
        ("y,x\n1,\n0,NA\n", "No row is complete"),
        ("y,x\n", "empty"),
        ("", "empty"),
        (bytes(range(256)), "not text"),
    ],
)
def test_invalid_tables_are_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.25), (".", 1250)])
def test_the_decimal_option_resolves_an_ambiguity(read, decimal, value):
    assert read("y;x\n1;1,250\n", decimal=decimal).frame["x"].item() == value


def test_another_column_resolves_an_ambiguity(read):
    assert read("y;x;z\n1;1,250;0,5\n", "y ~ x + z").frame["x"].item() == 1.25


def test_categories(read):
    content = "y,x,z\nYES,1,3+\nno,2.0,1\nYes,1,3+\n"
    frame = read(content, "y ~ C(x) + C(z)").frame.astype(str)
    assert frame.to_dict("list") == {
        "y": ["YES", "no", "YES"],
        "x": ["1", "2", "1"],
        "z": ["3+", "1", "3+"],
    }
    with pytest.raises(ValueError, match="'2x' in row 3"):
        read("y,x\n1,1\n0,2x\n1,2\n", "y ~ C(x)")
    with pytest.warns(UserWarning, match="both 'PARIS' and 'Paris'"):
        read("y,x\n1,Paris\n0,PARIS\n")


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [
        ("cp1252", ["Zürich", "Genève"]),
        ("cp1250", ["Łódź", "Gdańsk"]),
        ("cp1251", ["Москва", "Казань"]),
    ],
)
def test_an_encoding_is_given_or_else_named_as_a_guess(read, encoding, towns):
    content = "y,x\n1,{}\n0,{}\n".format(*towns).encode(encoding)
    assert read(content, encoding=encoding).frame["x"].tolist() == towns
    with pytest.warns(UserWarning, match=f"read as {encoding}, which is a guess"):
        assert read(content).frame["x"].tolist() == towns
    with pytest.raises(ValueError, match=r"as utf-8 .*--encoding"):
        read(content, encoding="utf-8")


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_when_named(tmp_path, state):
    path, book = tmp_path / "table.xlsx", openpyxl.Workbook()
    for sheet, x in [(book.active, 1), (book.create_sheet("shown"), 2)]:
        sheet.append(["y", "x"])
        sheet.append([1, x])
    book["Sheet"].sheet_state, book.active = state, 1
    book.save(path)
    with pytest.warns(UserWarning, match="sheet 'shown'"):
        assert read_table(path, ["y ~ x"], Dialect()).frame["x"].item() == 2
    assert read_table(path, ["y ~ x"], Dialect(sheet="Sheet")).frame["x"].item() == 1


@pytest.mark.parametrize(
    ("cells", "test", "expected"),
    [
        ("Yes No YES", "g == 'Yes'", [1, 0, 1]),
        ("Yes No Yes", "g == 'yes'", [1, 0, 1]),
        ("TRUE FALSE TRUE", "g != 'TRUE'", [0, 1, 0]),
        ("NA EU NA", "g == 'NA'", [1, 0, 1]),
        ("01 1 02", "g.isin(['01', '02'])", [1, 0, 1]),
        ("1.10 2 3", "g == '1.10'", [1, 0, 0]),
    ],
)
def test_a_formula_sees_labels_as_they_are_spelt(read, cells, test, expected):
    formula = f"y ~ I({test})"
    frame = read("y,g\n" + "".join(f"1,{cell}\n" for cell in cells.split()), formula).frame
    assert design_matrix(formula, frame).X[:, 1].tolist() == expected


@pytest.mark.parametrize("formula", ["y ~ C(g)", "y ~ (1 | g)"])
@pytest.mark.parametrize("codes", [["1.1", "1.10"], ["7", "007"]])
def test_codes_that_are_equal_as_numbers_stay_apart(read, formula, codes):
    with pytest.warns(UserWarning, match="two categories"):
        assert read("y,g\n1,{}\n0,{}\n".format(*codes), formula).frame["g"].tolist() == codes


def test_totals_and_thousands_are_told_from_data(read):
    with pytest.raises(ValueError, match="'Total' in row 4"):
        read("site,y,x\na,3,0.5\nb,0,0.25\nTotal,3,1\n", "I(y > 0) ~ x")
    balanced = "k,y,x\nTotal hip,1,50\nTotal knee,0,50\nhip,1,50\nknee,1,50\n"
    assert len(read(balanced).frame) == 4
    with pytest.raises(ValueError, match="'Sum' in row 4"):
        read("k,y,x\na,1,5\nb,1,6\nSum,1,11\na,0,1\nb,0,2\nSum,0,3\n")
    assert len(read("y,x\n1,Total\n0,Partial\n1,Total\n").frame) == 3
    with pytest.raises(ValueError, match=r"ambiguous: '1.026'"):
        read("y,x,z\n1,986,0.5\n0,1.026,2\n", "y ~ x + z")
    assert read("y,x\n1,986\n0,1.026\n", decimal=",").frame["x"].tolist() == [986, 1026]
    assert read("y,x\n1,986\n0,1.026\n1,2.5\n").frame["x"].tolist() == [986, 1.026, 2.5]


def test_new_rows_are_read_as_the_fitted_ones_were(read, tmp_path):
    formula, path = "y ~ ok + C(kids) + (1 | site)", tmp_path / "new.csv"
    fitted = read("y,ok,kids,site\n1,Yes,1,007\n0,No,3+,008\n0,No,3+,008\n", formula)
    design = design_matrix(formula, fitted.frame)
    path.write_text("site,kids,ok\n008,1,YES\nnew,1,no\n")
    new = NewRows.from_frame(design, read_new_rows(path, design, Dialect(), fitted))
    assert new.data["X"].tolist() == [[1, 1, 0], [1, 0, 0]]
    assert new.data["site_level_index"].tolist() == [1, -1]


def test_rows_are_dropped_for_any_formula_but_not_for_unused_columns(read):
    table = read("y,x,z,unused\n1,,1,1\n0,1,n/a,1\n1,2,3,\n", "y ~ x", "y ~ z")
    expected = pd.DataFrame({"y": 1.0, "x": 2.0, "z": 3.0}, index=pd.Index([4], name="row"))
    pd.testing.assert_frame_equal(table.frame, expected)
    assert (table.rows_dropped, table.missing) == (2, {"x": 1, "z": 1})


@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        ("y ~ center(x) + np.log(`a b`):c.d", {"y", "x", "a b", "c.d"}),
        ("y ~ scale + C(x, contr.treatment(2)) + I(Q('a b')**2)", {"y", "scale", "x", "a b"}),
        ("y ~ log(scale)", {"y", "scale"}),
        ("Y ~ . - x", {"Y", "a b", "c.d", "scale"}),
    ],
)
def test_only_the_columns_of_the_formula_are_read(read, formula, columns):
    assert set(read("y,x,a b,c.d,scale\n1,2,3,4,5\n", formula).frame) == columns


@pytest.mark.parametrize(
    "formula", ["", "x", "~ x", "1 ~ 1", "I(1) ~ 1", "y ~ a b", "y ~ I(x +)", "y ~ C(x"]
)
def test_a_broken_formula_is_named(read, formula):
    with pytest.raises(ValueError, match="formula"):
        read("y,x\n1,2\n", formula)


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=8),
    st.sampled_from([",.", ";.", ";,", "\t.", "\t,"]),
    st.sampled_from(["", "0{}n/a\n"]),
)
def test_numbers_come_back_exactly(read, values, marks, gap):
    separator, decimal = marks
    values = [*values, 0.5]
    rows = [f"1{separator}{value!r}\n".replace(".", decimal) for value in values]
    content = f"y{separator}x\n" + "".join(rows) + gap.format(separator)
    assert read(content).frame["x"].tolist() == values


@pytest.mark.parametrize(
    "ids",
    [
        ["001", "002", "010"],
        ["1234567890123456789", "1234567890123456790", "9999999999999999999"],
        ["1.10", "1.20", "2.0"],
        ["1E5", "2E3", "30"],
        ["2", "10", "A"],
    ],
)
def test_ids_keep_their_spelling_and_do_not_set_the_decimal_mark(read, ids):
    content = "y;x;g\n" + "".join(f"1;{x},5;{label}\n" for x, label in enumerate(ids))
    design = design_matrix("y ~ x + (1 | g)", read(content, "y ~ x + (1 | g)").frame)
    assert [label for (label,) in design.groups[0].levels] == ids
    assert design.X[:, 1].tolist() == [0.5, 1.5, 2.5]


def test_zero_padded_categories_keep_their_names(read):
    frame = read("y,g\n1,01\n0,02\n1,10\n", "y ~ C(g)").frame
    assert design_matrix("y ~ C(g)", frame).names[1:] == ["C(g)[T.02]", "C(g)[T.10]"]


def test_ids_that_a_spreadsheet_rounded_are_rejected(read, tmp_path):
    with pytest.raises(ValueError, match=r"'1.23457E\+18' in row 2.*rounded"):
        read("y,g\n1,1.23457E+18\n0,2\n", "y ~ (1 | g)")
    path = write_workbook(tmp_path / "t.xlsx", [["y", "g"], [1, 1234567890123456789], [0, 2]])
    with pytest.raises(ValueError, match=r"in row 2.*rounded"):
        read_table(path, ["y ~ (1 | g)"], Dialect())


@pytest.mark.parametrize(
    "error", ["#DIV/0!", "#VALUE!", "#NAME?", "#N/A", "#REF!", "#WERT!", "#NV", "#¡NUM!", "Err:502"]
)
def test_spreadsheet_error_values_are_missing(read, error):
    content = f"y,x,g\n1,{error},#1\n0,2,{error}\n{error},3,#1\n1,4,#2\n"
    table = read(content, "y ~ x + (1 | g)")
    assert table.frame.to_dict("list") == {"y": [1], "x": [4], "g": ["#2"]}
    assert table.missing == {"y": 1, "x": 1, "g": 1}


def test_few_values_with_a_frequent_text_are_categories(read):
    content = "y,x\n" + "1,0\n0,2\n1,10\n0,11+\n" * 5
    with pytest.warns(UserWarning, match=r"categories 0, 2, 10, 11\+"):
        frame = read(content).frame
    assert design_matrix("y ~ x", frame).names[1:] == ["x[T.2]", "x[T.10]", "x[T.11+]"]
    with pytest.raises(ValueError, match="'1O' in row 22"):
        read(content + "1,1O\n")
    with pytest.raises(ValueError, match=r"'11\+' in row 5, column 'x' is not a number"):
        read(content, "y ~ log(x)")
    with pytest.raises(ValueError, match="'<5' in row 2"):
        read("y,x\n" + "".join(f"1,<5\n0,{x}\n" for x in range(5, 30)))


def test_dates_are_ordered_and_merged_by_value(read):
    frame = read("y,g\n1,15/01/2024\n0,03/02/2024\n1,3/2/2024\n", "y ~ C(g)").frame
    assert design_matrix("y ~ C(g)", frame).X[:, 1:].tolist() == [[0], [1], [1]]
    with pytest.warns(UserWarning, match="holds dates"):
        read("y,x\n1,2024-01-15\n0,2024-02-03\n")


def write_workbook(path, rows, merged_ranges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell_range in merged_ranges:
        book.active.merge_cells(cell_range)
    book.save(path)
    return path


def test_merged_cells_fill_their_ranges(tmp_path):
    rows = [["Title"], ["g", "y", "Scores"], [None, None, "x", "z"], ["a", 1, 2, 3]]
    rows += [[None, 0, 4], ["Subheading"], ["b", 1, 5, 6], [None, 0, None, 7]]
    ranges = ["A1:D1", "A2:A3", "B2:B3", "C2:D2", "A4:A5", "C5:D5", "A6:D6", "A7:A8", "C7:C8"]
    path = write_workbook(tmp_path / "t.xlsx", rows, ranges)
    expected = {"y": [1, 0, 1, 0], "g": list("aabb"), "x": [2, 4, 5, 5], "z": [3, 4, 6, 7]}
    assert read_table(path, ["y ~ g + x + z"], Dialect()).frame.to_dict("list") == expected
    assert read_table(path, ["y ~ g"], Dialect()).frame["g"].tolist() == expected["g"]


def test_merged_cells_of_an_ods_file_fill_their_ranges(tmp_path):
    def format_cell(text, attributes=""):
        opening = f'<table:table-cell office:value-type="string" {attributes}>'
        return f"{opening}<text:p>{text}</text:p></table:table-cell>"

    rows = [
        format_cell("y") + format_cell("x"),
        format_cell(1) + format_cell("a", 'table:number-rows-spanned="2"'),
        format_cell(0) + "<table:covered-table-cell/>",
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            '<table:table table:name="data">'
            + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert read_table(tmp_path / "t.ods", ["y ~ x"], Dialect()).frame["x"].tolist() == ["a", "a"]


def test_a_workbooks_typed_numbers_are_never_ambiguous(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", [["y", "x"], [1, 986], [0, 1.026], [1, "2,5"]])
    assert read_table(path, ["y ~ x"], Dialect()).frame["x"].tolist() == [986, 1.026, 2.5]


@pytest.fixture
def read_new(read, tmp_path):
    """Return the encoded rows of a table to predict for: text, bytes, or a workbook's rows."""

    def read_new(fitted_content, content, formula="y ~ x"):
        fitted, path = read(fitted_content, formula), tmp_path / "new.csv"
        if isinstance(content, list):
            path = write_workbook(tmp_path / "new.xlsx", content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        design = design_matrix(formula, fitted.frame)
        return NewRows.from_frame(design, read_new_rows(path, design, Dialect(), fitted)).data

    return read_new


DECIMAL_COMMA = "y;x\n1;1.250,5\n0;3\n"
DECIMAL_POINT = 'y,x\n1,"1,250.5"\n0,3\n'


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        (DECIMAL_COMMA, "x\n1.500\n", [1500]),
        (DECIMAL_COMMA, "x\n1,500\n2,5\n", [1.5, 2.5]),
        (DECIMAL_COMMA, "x\n1.5\n", [1.5]),
        (DECIMAL_COMMA, [["x"], [1.125], ["1.500"]], [1.125, 1500]),
        ("y;x\n1;1.250.000\n0;3\n", "x\n1.500\n", [1500]),
        (DECIMAL_POINT, 'x\n"1,500"\n', [1500]),
        (DECIMAL_POINT, "x;z\n1.500;1\n986;1\n", [1.5, 986]),
        ("y,x\n1,1\n0,3\n", "x\n1.500\n", [1.5]),
    ],
)
def test_new_rows_inherit_the_number_format(read_new, fitted, new, expected):
    assert read_new(fitted, new)["X"][:, 1].tolist() == expected


DAY_FIRST = "y,g\n1,03/04/2024\n0,04/03/2024\n1,25/04/2024\n"


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        ("y,g\n1,1\n0,2\n", "g\n2.0\nx\n1\n", [1, -1, 0]),
        ("y,g\n1,001\n0,002\n", "g\n002\n003\n", [1, -1]),
        (f"y,g\n1,{10**18}\n0,{10**18 + 2}\n", f"g\n{10**18 + 1}\n{10**18 + 2}\n", [-1, 1]),
        ("y,g\n1,1\n0,A\n", [["g"], [1], ["A"]], [0, 1]),
        (DAY_FIRST, "g\n3/4/2024\n2024-03-04\n5/4/2024\n", [1, 0, -1]),
        (DAY_FIRST, [["g"], [datetime(2024, 4, 3)]], [1]),
    ],
)
def test_new_rows_match_the_fitted_groups(read_new, fitted, new, expected):
    assert read_new(fitted, new, "y ~ (1 | g)")["g_level_index"].tolist() == expected


@pytest.mark.parametrize(
    ("fitted", "new", "note", "expected"),
    [
        ("y,g\n1,Bern\n0,Paris\n", "g\nPARIS\n", "'PARIS' is read as the fitted 'Paris'", [1]),
        ("y,g\n1,001\n0,002\n", "g\n1\n", "'1' is predicted as a new group.*'001'", [-1]),
        ("y,g\n1,1\n0,2\n", "g\n01\n", "'01' is predicted as a new group", [-1]),
        ("y,g\n1,Łódź\n0,Gdańsk\n1,Łeba\n".encode("cp1250"), b"g\n\xa3eba\n", "cp1250", [1]),
    ],
)
def test_a_similar_label_in_new_rows_gets_a_note(read_new, fitted, new, note, expected):
    with pytest.warns(UserWarning, match=note):
        assert read_new(fitted, new, "y ~ (1 | g)")["g_level_index"].tolist() == expected


@pytest.mark.parametrize(
    ("fitted", "new", "formula", "message"),
    [
        (DECIMAL_COMMA, "x\n1.500\n2.5\n", "y ~ x", "'1.500' in row 2.*fitted table has a decimal"),
        ("y,x\n1,986\n0,1250\n", "x\n1.500\n", "y ~ x", "ambiguous: '1.500'"),
        ("y,x\n1,1\n0,2\n", "x\n1\n1\n3+\n3+\n", "y ~ x", r"'3\+' in row 4.*held numbers"),
        (DAY_FIRST, "g\n04/25/2024\n", "y ~ (1 | g)", "month first"),
        ("y,g\n1,2024-03-04\n0,2024-04-03\n", "g\n03/04/2024\n", "y ~ (1 | g)", "ambiguous"),
    ],
)
def test_ambiguous_new_rows_are_rejected(read_new, fitted, new, formula, message):
    with pytest.raises(ValueError, match=message):
        read_new(fitted, new, formula)
