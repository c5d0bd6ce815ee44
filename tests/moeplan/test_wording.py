"""What the screen says of a plan's layouts, shortlist and dangers."""

import pytest

import moeplan
from moeplan.cli.details import details
from moeplan.cli.summary import summary
from moeplan.documents.wording import shortlist_rows

pytestmark = pytest.mark.usefixtures("without_fronts")


@pytest.fixture(scope="module")
def pipeline(without_fronts):
    pins = ["prefill.gpus=8", "prefill.pp=8", "decode.gpus=8", "decode.ep=8", "decode.attention_tp=1"]
    return moeplan.optimize(moeplan.Problem(slo="none", gpus=16, gpu="h200", pin=pins, search="exhaustive"))


def test_a_pipeline_is_not_named_by_the_size_of_one_stage(pipeline):
    screen = " ".join(summary(pipeline).split())
    assert "1 prefill instance of 8 GPUs: 8 pipeline stages" in screen
    verbose = " ".join(details(pipeline).split())
    assert "this prefill pipeline" in verbose and "1-GPU" not in screen + verbose


def test_labels_whose_fleets_read_alike_share_a_row(pipeline):
    peak, dependable = pipeline.shortlist
    unseen_change = [pool.replace(packing=pool.packing + 1e-6) for pool in dependable.pools]
    _, *rows = shortlist_rows(pipeline.replace(shortlist=[peak, dependable.replace(pools=unseen_change)]))
    assert [row[0] for row in rows] == ["peak, dependable (plan)"]


def test_only_the_assumptions_that_may_stop_a_launch_are_on_the_short_screen(pipeline):
    screen = summary(pipeline.replace(assumptions=["Unconfirmed: a KV transfer.", "Nodes talk over infiniband."]))
    assert "Unconfirmed: a KV transfer." in screen and "infiniband." not in screen
