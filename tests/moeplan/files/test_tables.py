import csv
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from costmodel.errors import InputError, InputWarning
from moeplan.files.csv_output import csv_text
from moeplan.files.tables import read_table


def table(content):
    return read_table(content, Path("t.csv"), ["name", "tpot_ms", "gpus"]).parsed(["tpot_ms"], ["gpus"])


@pytest.mark.parametrize(
    "content",
    [
        'name,gpus,tpot_ms\n"a, b",1024,2.5',
        'Runs by name\n\n NAME , GPUs ,Tpot (ms),other\n,,,\n"a, b" ,"1,024",2.5,x\n\n',
        "sep=;\nname;gpus;tpot_ms\na, b;1.024;2,5",
        "tpotMs\tname\tgpus\n2,50\ta, b\t1\u202f024\n# checked\ntpotMs\tname\tgpus",
        "name|gpus|tpot_ms|\na, b|1'024|25E-1|",
        'Runs of the whole week\nSaved by Jo, 2024-01-01 10:00\nname gpus tpot_ms\n"a, b" 1024 2,5',
        "Runs, all of them, by day, by GPU, by model\nname;gpus;tpot_ms\na, b;1024;2,5",
    ],
)
def test_forms_of_one_table(content):
    assert table(content).frame.to_dicts() == [{"name": "a, b", "gpus": 1024, "tpot_ms": 2.5}]


def test_quotes_and_line_numbers_are_kept_in_untidy_text():
    read = table('# 5" disks\nname, gpus\n5" disk, 1\n\n "a, b" , 2\n')
    assert (read.frame.rows(), read.lines.to_list()) == ([('5" disk', 1), ("a, b", 2)], [3, 5])


def test_the_row_limit(monkeypatch):
    monkeypatch.setattr("moeplan.files.sheets.MAX_REQUESTS", 5000)
    assert len(table("gpus\n" + "8\n" * 5000).frame) == 5000
    with pytest.raises(InputError, match="limit of 5,000 rows"):
        table("gpus\n" + "8\n" * 5001)


@settings(deadline=None)  # the first example imports the libraries
@given(st.lists(st.integers(-(10**12), 10**12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_countrys_spelling(cents, marks):
    cells = [f"{value / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in cents]
    content = "name;tpot_ms\n" + "\n".join(f"x;{cell}" for cell in cells)
    assert table(content).frame["tpot_ms"].to_list() == [value / 100 for value in cents]


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("name,tpot_ms\na,1.234", 1.234),
        ("name;tpot_ms\na;1.234\nb;0.5", 1.234),
        ("name;tpot_ms\na;1.234\nb;0,5", 1234),
        ("gpus;tpot_ms\n1.024;1,234", 1.234),
    ],
)
def test_the_rest_of_the_file_decides_an_ambiguous_number(content, value):
    assert table(content).frame["tpot_ms"][0] == value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("name;tpot_ms\na;1.234", "line 2: tpot_ms is '1.234'.*thousands separator"),
        ("name;tpot_ms\na;1,234\nb;0,5\nc;0.5", "line 2.*thousands separator"),
        ('name,gpus\n"two\nlines",1\n\nb,eight', "line 5: gpus is 'eight'"),
        ("name,tpot_ms\na,1e999", "not a number"),
        ("name,gpus\na,2.5", "not a whole number"),
        ("name,tpot_ms\na,2,5", "line 2.*more cells"),
        ('name,gpus\n"a,1\nb,2', "line 2.*quoted"),
        ("name,gpus,GPUs\na,1,2", "appears twice"),
        ("a,b\n1,2", "no header"),
        ("spare gpus\n8 16", "no header"),
        ("name,gpus\n", "no rows"),
    ],
)
def test_faults_name_line_and_value(content, cause):
    with pytest.raises(InputError, match=cause):
        table(content).check()


def test_a_total_row_is_not_data():
    with pytest.warns(InputWarning, match="'Total' are not read"):
        assert table("name,gpus\na,8\nTotal,8\n").frame.rows() == [("a", 8)]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("name", ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\t=1", "a;=1", "a\r=1"])
def test_names_stay_text_in_a_spreadsheet(name, delimiter):
    rows = csv.reader(io.StringIO(csv_text([{name: name}])), delimiter=delimiter)
    cells = [cell.strip() for row in rows for cell in row]
    assert len(cells) >= 2
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


def test_cells_are_quoted_and_blanks_stay_blank():
    rows = [{"name": "a,b", "x": -1.5}, {"name": "h800", "x": None}]
    assert csv_text(rows) == 'name,x\n"a,b",-1.5\nh800,\n'
