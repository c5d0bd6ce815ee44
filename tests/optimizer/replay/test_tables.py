import pytest
from hypothesis import given
from hypothesis import strategies as st

from costmodel.schedule import Pass
from costmodel.specs.workload import Workload
from costmodel.work import Work
from optimizer.replay.loops import pass_s, step_s

WORKLOAD = Workload.fixed(30_000, 1000)


@pytest.fixture(scope="module")
def instance(cluster, pool):
    aggregated = pool("aggregated", gpus=4, batch_per_gpu=64)
    return cluster(aggregated, workload=WORKLOAD).stages[0].instances[0], aggregated.serving(WORKLOAD)


@given(running=st.integers(1, 256), context=st.floats(1, 31_000))
def test_steps_follow_the_cost_model(instance, running, context):
    server, c = instance
    work = Work.of_decode(server.system, c.replace(batch_per_gpu=running / 4, decode_context=context))
    assert step_s(server.step_times, running, context, 1.0) == pytest.approx(Pass(work).time_s.item(), rel=0.03)


@given(tokens=st.integers(1, 4096), ranks=st.floats(1, 4), context=st.floats(1, 30_000))
def test_passes_follow_the_cost_model(instance, tokens, ranks, context):
    server, c = instance
    work = Work.of_prefill(server.system, c.replace(prefill_context=context), tokens, tokens * ranks)
    assert pass_s(server.pass_times, tokens, tokens * ranks, context) == pytest.approx(
        Pass(work).time_s.item(), rel=0.03
    )
