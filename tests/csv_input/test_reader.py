import io

import pytest

from banditd.csv_input.errors import CsvInputError
from banditd.csv_input.reader import read_columns


def read_csv_text(text, encoding="utf-8"):
    return read_columns(io.BytesIO(text.encode(encoding)), ["name", "unit price"])


@pytest.mark.parametrize(
    "text",
    [
        "name,unit_price\nblue,1234.5\n=red,0.25\n",
        "\ufeffName,Unit Price\r\nblue,1234.5\r\n'=red,25%\r\n",
        "sep=;\nname;unit-price\nblue;1.234,5\n=red;0,25\n",
        'Prices, March\n\nname,unit_price,,\n,,,\nblue,"$1,234.50",,\n\n=red,.25,,\n',
        "note\tunit_price\tname\nx\t1 234,50 €\t blue \nnote\tunit_price\tname\n\t2,5E-1\t=red\n",
    ],
)
def test_spreadsheet_formats_give_same_columns(text):
    columns = read_csv_text(text)
    assert columns["name"].texts == ["blue", "=red"]
    assert columns["unit_price"].parse_numbers().tolist() == [1234.5, 0.25]


@pytest.mark.parametrize("cell", ["12000", "12,000", "12.000", "12 000", "12'000", "12000.0", "1.2E+04"])
def test_count_accepts_any_thousands_separator(cell):
    assert read_csv_text(f"name;unit_price\nblue;{cell}\n")["unit_price"].parse_counts().tolist() == [12_000]


@pytest.mark.parametrize("cell", ["-3", "2.5", "0.250", "300%", "many", ""])
def test_invalid_count_is_rejected_with_row(cell):
    with pytest.raises(CsvInputError, match=r"row 2, column 'unit_price'.*non-negative integer"):
        read_csv_text(f"name;unit_price\nblue;{cell}\n")["unit_price"].parse_counts()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "empty"),
        ("name,unit_price\n", "no rows"),
        ("Title\nname,cost\nblue,1\n", "row 2 has no column 'unit_price'; its columns are: name, cost"),
        ("name,unit_price,Name\nblue,1,red\n", "'name' twice"),
        ("name,unit_price\nblue,1,234\n", "row 2 has more cells"),
        ("name,unit_price\nblue,1\n\nred,NaN\n", "row 4, column 'unit_price': 'NaN' is not a number"),
        ("name;unit_price\nblue;1.234\n", "row 2.*ambiguous separator"),
        ("name;unit_price\nblue;0.5\nred;0,5\n", "row 3.*different decimal mark"),
    ],
)
def test_invalid_file_is_rejected_with_cause(text, expected_message):
    with pytest.raises(CsvInputError, match=expected_message):
        read_csv_text(text)["unit_price"].parse_numbers()


def test_composed_and_decomposed_accents_are_equal():
    assert read_csv_text("name,unit_price\ngr\u00fcn,1\ngru\u0308n,2\n")["name"].texts == ["grün"]


def test_long_file_keeps_texts_and_row_numbers():
    names = read_csv_text("name,unit_price\n" + "blue,1\n\nred,2\n" * 500)["name"]
    assert (names.texts, names.codes.tolist(), names.row_numbers[-1]) == (
        ["blue", "red"],
        [0, 1] * 500,
        1_501,
    )


def test_non_utf8_file_is_rejected_with_instructions():
    with pytest.raises(CsvInputError, match="CSV UTF-8"):
        read_csv_text("name,unit_price\ngrün,1\n", "cp1252")


def test_missing_column_error_lists_header_when_first_cell_is_empty():
    with pytest.raises(CsvInputError, match=r"row 1 .* its columns are: item, cost, click$"):
        read_csv_text(",item,cost,click\n0,blue,0.5,1\n1,orange,0.5,0\n")


def read_times(*cells):
    text = "name;unit_price\n" + "".join(f"blue;{cell}\n" for cell in cells)
    return read_csv_text(text)["unit_price"].parse_times().tolist()


@pytest.mark.parametrize(
    "cell",
    [
        "2026-01-31T15:30:00Z",
        "2026-01-31 15:30:00.000 UTC",
        "2026-01-31 16:30:00 +0100",
        "2026/1/31 15:30",
        "31.01.2026 15:30",
        "31/01/26 15:30:00",
        "1/31/2026 3:30 PM",
        "Jan 31, 2026, 3:30pm",
        "Sat, 31 Jan 2026 15:30:00 GMT",
        "1769873400",
        "1769873400000",
    ],
)
def test_time_is_read_in_each_spelling(cell):
    assert read_times(cell) == [1_769_873_400]


def test_order_of_day_and_month_follows_the_whole_column():
    assert read_times("02/01/2026", "31/01/2026") == read_times("01/02/2026", "01/31/2026")


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        (["01/02/2026"], "day or the month first"),
        (["31/01/2026", "01/31/2026"], "row 3.*another order"),
        (["2026-02-30"], "is not a time"),
        ([""], "an empty cell is not a time"),
    ],
)
def test_invalid_time_is_rejected_with_cause(cells, expected_message):
    with pytest.raises(CsvInputError, match=expected_message):
        read_times(*cells)
