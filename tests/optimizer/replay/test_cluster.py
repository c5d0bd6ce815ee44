import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from costmodel.serving import estimate
from costmodel.specs.workload import Trace, Workload
from optimizer.replay.instance import steps_needed
from optimizer.replay.requests import Requests, mean_request
from optimizer.replay.routing import route

TOO_LONG = 50_000_000


def trace(*rows):
    """From rows of arrival, prompt, output and cached tokens."""
    arrival_s, *lengths = zip(*rows, strict=True)
    return Trace(np.array(arrival_s, float), *map(np.array, lengths))


@pytest.mark.parametrize("load", [0.3, 0.8])
def test_one_prompt_at_a_time_waits_as_in_md1(cluster, pool, load):
    workload = Workload.fixed(1000, 1)
    prefill = pool("prefill", tokens_per_gpu=1000)
    fleet = cluster(prefill, pool("decode"), workload=workload)
    alone = estimate(fleet.stages[0].instances[0].system, prefill.serving(workload))
    service_s = 1000 / alone.tok_s_per_gpu.item()
    wait_s = fleet.run(Requests(mean_request(workload)).at(load / service_s, 100_000), 0).ttft_s - alone.ttft_s
    assert wait_s.mean() == pytest.approx(load * service_s / (2 * (1 - load)), rel=0.06)
    assert np.mean(wait_s < 1e-6) == pytest.approx(1 - load, abs=0.01)


@given(
    rows=st.lists(
        st.tuples(st.floats(0, 2), st.integers(1, 200_000) | st.just(TOO_LONG), st.integers(1, 300), st.floats(0, 0.9)),
        min_size=1,
        max_size=40,
    ),
    phases=st.sampled_from([("prefill", "decode"), ("aggregated",)]),
    drafts=st.integers(0, 2),
)
def test_no_request_or_token_is_lost_or_counted_twice(cluster, pool, rows, phases, drafts):
    requests = trace(*((t, prompt, output, int(prompt * hit)) for t, prompt, output, hit in sorted(rows)))
    pools = [pool(p, n, gpus, batch_per_gpu=2, draft_tokens=drafts) for p in phases for n, gpus in [(2, 2), (1, 4)]]
    run = cluster(*pools, workload=Workload.of_trace(requests)).run(requests, 0)
    assert (run.completed == (requests.input_len < TOO_LONG)).all()
    assert run.tokens_by(run.end_s) == pytest.approx(requests.output_len[run.completed].sum())
    assert (run.ttft_s[run.completed] > 0).all()
    assert (run.joined_s >= requests.arrival_s)[run.completed].all()
    assert (run.rest_s[run.completed & (requests.output_len > 1)] > 0).all()


def test_a_request_alone_takes_what_the_cost_model_says(cluster, pool):
    workload = Workload.fixed(1000, 100)
    decode = pool("decode", batch_per_gpu=1)
    prefill = pool("prefill", tokens_per_gpu=1000)
    fleet = cluster(prefill, decode)
    first, last = (stage.instances[0].system for stage in fleet.stages)
    run = fleet.run(trace((5, 1000, 100, 0)), 0)
    assert run.ttft_s == pytest.approx(estimate(first, prefill.serving(workload)).ttft_s)
    assert run.tpot_s == pytest.approx(estimate(last, decode.serving(workload)).tpot_s, rel=1e-3)


def test_ranks_prefill_side_by_side_and_cache_hits_save_chunks(cluster, pool):
    fleet = cluster(
        pool("prefill", gpus=2, tokens_per_gpu=1000), pool("decode", gpus=2), workload=Workload.fixed(3000, 2)
    )
    ttft_s = fleet.run(trace(*[(0, 3000, 2, 0)] * 3, (100, 3000, 2, 2500)), 0).ttft_s
    assert ttft_s[0] == ttft_s[1] < 0.6 * ttft_s[2]
    assert ttft_s[3] < ttft_s[0] / 2


def test_a_full_batch_queues_and_the_wait_counts_in_tpot(cluster, pool):
    run = cluster(pool("prefill"), pool("decode", batch_per_gpu=2)).run(trace(*[(0, 1000, 100, 0)] * 3), 0)
    assert run.joined_s[2] == pytest.approx(run.joined_s[0] + run.rest_s[0], rel=0.01)
    assert run.tpot_s[2] > 1.5 * run.tpot_s[0]


def test_a_full_cache_queues_before_the_batch_is_full(cluster, pool):
    fleet = cluster(pool("prefill", 2), pool("decode"), workload=Workload.fixed(500_000, 100))
    server = fleet.stages[1].instances[0]
    prompt = int(0.6 * server.rank_cache_bytes / server.system.model.kv_bytes_per_token("bf16"))
    run = fleet.run(trace(*[(0, prompt, 100, 0)] * 2), 0)
    assert run.joined_s[1] == pytest.approx(run.joined_s[0] + run.rest_s[0], rel=0.01)


def test_prompts_stall_an_aggregated_batch(cluster, pool):
    fleet = cluster(pool("aggregated"), workload=Workload.fixed(8000, 1000))
    alone = fleet.run(trace((0, 10, 1000, 0)), 0)
    stalled = fleet.run(trace((0, 10, 1000, 0), (alone.rest_s[0] / 2, 8000, 1, 0)), 0)
    interruption = fleet.stages[0].instances[0].system.parameters.interruption
    assert stalled.rest_s[0] - alone.rest_s[0] == pytest.approx(interruption * stalled.ttft_s[1], rel=0.1)


def test_the_router_shares_alike_and_passes_over_what_is_too_small(cluster, pool):
    small, large = cluster(pool("decode"), pool("decode", gpus=4)).stages[0].instances
    prompt = int(1.01 * small.rank_cache_bytes / small.system.model.kv_bytes_per_token("bf16"))
    dealt = dict(route([small, large], trace((0, prompt, 9, 0), *[(0, 1000, 9, 0)] * 5000)))
    assert 0 in dealt[large]
    assert len(dealt[large]) / len(dealt[small]) == pytest.approx(1, rel=0.01)


def test_drafts_are_accepted_by_position(cluster, pool):
    server = cluster(pool("decode", draft_tokens=2, acceptance=(0.8, 0.5))).stages[0].instances[0]
    rng = np.random.default_rng(0)
    assert 5000 / steps_needed(np.full(200, 5000), server.chances, rng).mean() == pytest.approx(2.2, rel=0.01)
    assert np.mean(steps_needed(np.full(20_000, 3), server.chances, rng) == 1) == pytest.approx(0.4, abs=0.02)
    assert steps_needed(np.array([0, 1, 7]), [1.0, 1.0], rng).tolist() == [0, 1, 3]


def test_a_step_waits_for_the_rank_with_the_longest_contexts(cluster, pool):
    fleet = cluster(pool("decode", gpus=4), workload=Workload.fixed(400_000, 100))

    def tpot_s(*prompts):
        return np.nanmin(fleet.run(trace(*((0, prompt, 1000, 0) for prompt in prompts)), 0).tpot_s)

    assert tpot_s(400_000, 1, 1, 1) > 1.5 * tpot_s(*[100_000] * 4)


def test_a_pass_waits_for_the_rank_with_the_most_attention(cluster, pool):
    fleet = cluster(pool("prefill", gpus=2), workload=Workload.fixed(200_000, 1))
    [long] = fleet.run(trace((0, 200_000, 1, 196_000)), 0).ttft_s
    assert fleet.run(trace((0, 200_000, 1, 196_000), (0, 4000, 1, 0)), 0).ttft_s[0] >= long
