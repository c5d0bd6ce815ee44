import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from costmodel import catalog
from costmodel.errors import InputError, InputWarning
from moeplan.files.loads.reader import read_loads
from moeplan.files.loads.shapes import Known
from moeplan.files.loads.table import read_load_table

pytestmark = pytest.mark.filterwarnings("error::costmodel.errors.InputWarning")
COUNTS = [[5, 1200, 7], [13, 0, 9]]
V3 = catalog.model("deepseek-v3")


def read(content, model=None, **known):
    return read_load_table(content, "loads.csv", Known(model, **known)).tolist()


def table(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        "5,1200,7\n13,0,9",
        "5 1200  7\n13 0 9",
        "5;1.200;7\n13;0;9",
        "Loads, day 1\n\ne0;e1;e2\n5,0;1.200,0;7\n13;0;9",
        "Loads of the week\n5,1 200,7\n13,0,9",
        "Loads, all ranks, day 1\n5 | 1200 | 7\n13 | 0 | 9",
        "Loads, all ranks, day 1\n5 1200 7\n13 0 9",
        ",ep_0,ep_1,ep_2\nlayer_0,5,1200,7\nlayer_1,13,0,9",
        ",0,1,2\n0,5,1200,7\n1,13,0,9",
        "e0,e1,e2\n0,5,1200,7\n1,13,0,9",
        "a,5,1200,7\nb,13,0,9",
        "e1,e2,e0\n1200,7,5\n0,9,13",
        "MoE layer no.,e0,e1,e2\n1,13,0,9\n0,5,1200,7",
        "e0,e1,e2,layer_id\n5,1200,7,0\n13,0,9,1",
        ",layer,0,1,2\n0,1,13,0,9\n1,0,5,1200,7",
        "layer/expert,0,1,2\nmodel.layers.0.mlp,5,1200,7\nmodel.layers.1.mlp,13,0,9",
        "expert,layer_0,layer_1\n0,5,13\n1,1200,0\n2,7,9",
        "expert,layer_0,layer_1\n(id),(tokens),(tokens)\n0,5,13\n1,1200,0\n2,7,9",
        "layer,e0,e1,e2\n1.0e+00,13,0,9\n0.0e+00,5,1200,7",
        "# l0 l1\n5 13\n1200 0\n7 9",
        "# layer by expert\n5 1200 7\n13 0 9",
        "expert,0,1,2\nlayer,,,\n0,5,1200,7\n1,13,0,9",
        "layer,e0,e1,e2\nqwen3.layers.0,5,1200,7\nqwen3.layers.1,13,0,9",
        "L0,L1\n5,13\n1200,0\n7,9",
        "Expert,1,0\n0,13,5\n1,0,1200\n2,9,7",
        "expert_0,5,13\nexpert_1,1200,0\nexpert_2,7,9",
        "layer,expert,count\n0,0,5\n0,1,1200\n0,2,7\n1,0,13\n1,2,9",
        "Tokens,Expert ID,Layer\n5,e0,L0\n1200,e1,L0\n7,e2,L0\n13,e0,L1\n9,e2,L1",
    ],
)
def test_forms_of_one_table(content):
    assert read(content) == [COUNTS]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("layer,e0,e1,e2\n0,5,1200,7\n1,13,0,9\nTotal,18,1200,16", "'Total' are not read"),
        ("Row Labels,0,1,2,Grand Total\n0,5,1200,7,1212\n1,13,0,9,22\nGrand Total,18,1200,16,1234", "Total"),
        ("layer,expert,n\n0,0,5\n0,1,1200\n0,2,7\n0,all,1212\n1,0,13\n1,2,9", "'all' are not read"),
        ("layer,expert,share,count\n0,0,.1,5\n0,1,.8,1200\n0,2,.1,7\n1,0,.6,13\n1,2,.4,9", "counts: 'share'"),
        ("e0,e1,e2,imbalance\n5,1200,7,2.9\n13,0,9,1.8", "counts: 'imbalance'"),
        ("e0,e1,e2,note\n5,1200,7,checked\n13,0,9", "counts: 'note'"),
        ("e0,e1,e2,\n5,1200,7,checked\n13,0,9,ok", "counts: column 4"),
        ("e1,e2,e3\n5,1200,7\n13,0,9", "experts from 1"),
        ("layer,rank,e0,e1,e2\n0,0,5,200,7\n0,1,0,1000,0\n1,0,6,0,9\n1,1,7,0,0", "added up"),
    ],
)
def test_what_is_dropped_or_assumed_is_said(content, warning):
    with pytest.warns(InputWarning, match=warning):
        assert read(content) == [COUNTS]


def test_totals_without_a_name_are_not_data():
    counts = np.arange(12).reshape(3, 4) ** 2
    with_sums = np.column_stack([counts, counts.sum(axis=1)])
    with pytest.warns(InputWarning, match="sum of the others"):
        assert read(table([*with_sums, with_sums.sum(axis=0)])) == [counts.tolist()]


@given(arrays(int, (2, 3, 4), elements=st.integers(1, 10**6)), st.randoms())
def test_windows_survive_every_form_and_any_order_of_rows(counts, random):
    numbered = {(w * 100, layer + 3, e): count for (w, layer, e), count in np.ndenumerate(counts)}
    forms = {
        "step,layer,expert,count": [(*labels, count) for labels, count in numbered.items()],
        "iteration,moe_layer,0,1,2,3": [(w, layer + 3, *counts[w, layer]) for w, layer in np.ndindex(2, 3)],
        "expert,window,layer_3,layer_4,layer_5": [(e, w, *counts[w, :, e]) for w, e in np.ndindex(2, 4)],
        "layer,expert,step_0,step_1": [(layer + 3, e, *counts[:, layer, e]) for layer, e in np.ndindex(3, 4)],
    }
    for header, rows in forms.items():
        random.shuffle(rows)
        assert read(table([[header], *rows])) == np.pad(counts, [(0, 0), (3, 0), (0, 0)]).tolist()


@pytest.mark.parametrize(("rows", "width"), [(4, 16), (4, 15), (8, 15)])
def test_a_first_column_that_may_be_layer_numbers_is_asked_about(rows, width):
    content = table([layer, *[50] * width] for layer in range(3, 3 + rows))
    with pytest.raises(InputError, match=f"of {width + 1} experts .--read-as by-expert.* of {width} experts"):
        read(content)
    assert np.shape(read(content, read_as="by-expert")) == (1, rows, width + 1)
    assert np.shape(read(content, read_as="numbered-rows")) == (1, 3 + rows, width)


@pytest.mark.parametrize("first", [0, 1, 3])
@pytest.mark.parametrize("header", [[], [["layer", *range(256)]]])
def test_the_model_settles_how_layers_are_numbered(tmp_path, first, header):
    (tmp_path / "a.csv").write_text(table([*header, *([first + n, *[n + 100] * 256] for n in range(58))]))
    loads = read_loads([tmp_path / "a.csv"], Known(V3))
    assert (loads.layers, loads.counts[0, :, 0].tolist()) == (list(range(3, 61)), list(range(100, 158)))


def test_experts_that_a_long_table_leaves_out_get_no_tokens():
    with pytest.warns(InputWarning, match="no counts for 254 of 256"):
        counts = np.array(read("layer,expert,count\n0,1,5\n0,7,6", V3))
    assert counts.shape == (1, 1, 256) and counts[0, 0, [1, 7]].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("5,6,7\n5,6\n5,6,7", "line 2: column 3 is blank"),
        ("layer,e0,e1,e2\n3,5,6\n4,5,6", "line 2: column 4 is blank"),
        ("5,6x,7\n5,6,7", "line 1: column 2 is '6x'"),
        ("5,6,7\n5,nan,7", "line 2: column 2"),
        ("5,,7\n5,6,7", "line 1: column 2"),
        ("layer,e0,e1\n,50,6\n1,5,6", "line 2: column 1 is ''"),
        ("layer,e0,e1\n#DIV/0!,50,6\n1,5,6", "line 2: column 1"),
        ("only,words", "no rows of numbers"),
        ("e0,e1,e1\n5,6,7", "'e1' appears twice"),
        ("layer,expert,count\n0,0,5\n0,0,6", "line 3: layer 0, expert 0 appears twice"),
        ("layer,expert,a1,b\n0,0,5,6", "could be the counts"),
        ("layer,count\n0,5\n1,6", "name no experts"),
        ("layer,slot,count\n0,0,5", "of slots"),
        ("layer,e0,e1\n0,5,6\nlast,5,6", "line 3: column 1 is 'last'"),
        ("step,layer,e0,e1\n0,0,5,6\n0,1,5,6\n1,0,5,6", "window 2 of 2 has no counts for layer 1"),
        ("0,0,5\n0,1,6\n1,0,7\n1,1,8", "first columns look like labels"),
        ("start_s,requests\n0,50\n60,70", "name no experts"),
    ],
)
def test_faults_are_named(content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n2023-11-16 18:15:50.99,396,109",
        "Timestamp,Model,Request tokens,Response tokens\n5,ChatGPT,472,18\n45,ChatGPT,1087,230",
        '{"timestamp": 0, "input_length": 5, "output_length": 5}\n' * 2,
    ],
)
def test_a_trace_is_not_loads(tmp_path, content):
    (tmp_path / "a").write_text(content)
    with pytest.raises(InputError, match="is a trace"):
        read_loads([tmp_path / "a"], Known())


def test_a_table_past_a_limit_is_refused_unparsed():
    assert len(read("70,5\n" * 2048)[0]) == 2048
    with pytest.raises(InputError, match="limit of 2,048 layers"):
        read("70,5,6\n" * 2048 + "70,x,6")
    with pytest.raises(InputError, match="limit of 8,192 experts"):
        read("expert,l0,l1\n" + "7,5,6\n" * 8192 + "7,x,6")
