import polars as pl
import pytest

from costmodel.errors import InputWarning
from moeplan.files.points import POINTS, read_points


@pytest.fixture
def points(tmp_path):
    def read(content):
        (tmp_path / "points.csv").write_text(content)
        return read_points(tmp_path / "points.csv")

    return read


def test_types_blanks_and_letter_case(points):
    frame = points("ID;Model;Phase;KV dtype;Batch per GPU;EP;balanced;owner\n007;./My/Model;Decode;N/A;1,5;;TRUE;me")
    filled = {name: value for name, value in frame.row(0, named=True).items() if value is not None}
    assert filled == {"id": "007", "model": "./My/Model", "phase": "decode", "batch_per_gpu": 1.5, "balanced": 1}
    assert set(frame.select(*POINTS.counts, *POINTS.means, *POINTS.flags, *POINTS.measured).dtypes) == {pl.Float64}


def test_a_bad_row_does_not_stop_the_rest(points):
    frame = points("id,gpus,balanced\na,eight,0\nb,16,\nc,8,maybe")
    assert frame["gpus"].to_list() == [None, 16, 8]
    first, second, third = frame["error"]
    assert "line 2: gpus is 'eight'" in first
    assert second is None
    assert "line 4: balanced is 'maybe'" in third


@pytest.mark.parametrize(
    ("name", "ours"), [("microbatch", "microbatches"), ("ISL", "input_len"), ("tp", "attention_tp")]
)
def test_a_column_that_is_misspelt_or_named_otherwise_is_reported(points, recwarn, name, ours):
    points(f"gpus,{ours},{name}\n8,2,2")
    assert not recwarn
    with pytest.warns(InputWarning, match=f"Did you mean '{ours}'"):
        points(f"gpus,{name}\n8,2")


def test_none_is_a_library_but_elsewhere_a_blank(points):
    frame = points("gpus,a2a_library,network\n8,None,none\n8,N/A,EFA")
    assert frame.select("a2a_library", "network").rows() == [("none", None), (None, "efa")]
