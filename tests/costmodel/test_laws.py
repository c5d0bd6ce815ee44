"""Laws that the cost model keeps for every model, GPU and layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from costmodel import catalog, routing
from costmodel.calibration.parameters import Parameters, parameters_for, scaled_parameters
from costmodel.candidates import Candidates
from costmodel.serving import estimate
from costmodel.specs.dtypes import USUAL_FORMATS
from costmodel.specs.workload import Workload
from costmodel.system import System
from studies.calibration.training import timed_parameters


@st.composite
def systems(draw):
    model, gpu, engine = (
        getattr(catalog, kind)(draw(st.sampled_from(catalog.names(f"{kind}s")))) for kind in ("model", "gpu", "engine")
    )
    phase = draw(st.sampled_from(["prefill", "decode", "aggregated"]))
    experts = draw(st.sampled_from([None, *USUAL_FORMATS]))
    return System(model, gpu, engine, phase, catalog.profile(), experts, draw(st.sampled_from(["bf16", "fp8"])))


def mixed(system, size=40, seed=0):
    """Layouts of every kind: with and without an all-to-all, TP, overlap and drafts."""
    pick = np.random.default_rng(seed).choice
    gpus = pick([1, 2, 8, 16, 72, 144], size).astype(float)
    ep = np.where(pick(3, size), gpus, 1)
    drafts = pick(4, size)
    c = Candidates(
        gpus=gpus,
        ep=ep,
        attention_tp=np.minimum(gpus, pick([1, 1, 2, 8], size)),
        redundant_experts=-system.model.experts % ep,
        microbatches=pick([1, 2], size),
        comm_sms=pick([0, 20], size) * (system.phase != "decode"),
        draft_tokens=drafts,
        accept_length=system.accept_length(drafts),
        batch_per_gpu=pick([0.25, 2, 32, 256], size),
        tokens_per_gpu=pick([256, 8192], size),
        packing=np.where(ep > 1, 1.05, 1.0),
    )
    return c.serving(Workload.fixed(3000, 500, 0.3))


@given(systems())
def test_a_candidate_scores_the_same_alone_as_in_a_batch(system):
    c = mixed(system, 12)
    together = estimate(system, c)
    for i in range(len(c)):
        alone = estimate(system, c[[i]])
        assert alone.tok_s_per_gpu[0] == pytest.approx(together.tok_s_per_gpu[i], rel=1e-12)
        assert alone.memory.total[0] == pytest.approx(together.memory.total[i], rel=1e-12)


@given(systems())
def test_a_faster_gpu_never_slows_a_step(system):
    c = mixed(system)
    gpu = system.gpu
    before = estimate(system, c).step.time_s
    for field in ("bf16_tflops", "fp8_tflops", "fp4_tflops", "hbm_tb_s", "link_gb_s", "nic_gb_s"):
        if getattr(gpu, field):
            faster = system.replace(gpu=gpu.replace(**{field: 1.7 * getattr(gpu, field)}))
            assert np.all(estimate(faster, c).step.time_s <= before * (1 + 1e-12)), field


@given(systems(), st.sampled_from([1.0, 0.01]))
def test_no_time_beats_its_physical_bound_however_kind_the_coefficients(system, factor):
    system = system.replace(trial_parameters=parameters_for({"all": factor}, set()))
    c = mixed(system)
    gpu = system.gpu
    model = system.model
    step = estimate(system, c).step
    ops = {op.name: op for op in step.ops}
    work = step.work
    for op in step.ops:
        assert np.all(op.time_s * (1 + 1e-9) >= op.flops / gpu.flops_per_s("fp4")), op.name
    weights = work.touched * model.expert_params * work.c.ep / work.c.gpus * system.formats.experts.bytes
    assert np.all(ops["routed experts"].time_s >= weights / gpu.hbm_bytes_per_s)
    if "combine" in ops and system.phase != "prefill":
        remote = model.top_k * (1 - np.minimum(1, gpu.domain_gpus / c.ep)) * work.groups.all_to_all
        assert np.all(ops["combine"].time_s >= work.ffn_tokens * remote * 2 * model.hidden / gpu.nic_bytes_per_s)
    assert np.all(step.gpu_s * (1 + 1e-9) >= sum(op.time_s * step.calls(op) for op in step.ops if not op.on_link))


@given(systems())
def test_more_load_takes_more_time_and_memory_and_gives_more_throughput(system):
    """Bisection over the load rests on this."""
    c = mixed(system).replace(batch_per_gpu=2.0, tokens_per_gpu=256.0)
    field = "tokens_per_gpu" if system.phase == "prefill" else "batch_per_gpu"
    ample = system.replace(gpu=system.gpu.replace(memory_gib=1e6))
    runs = [estimate(ample, c.replace(**{field: getattr(c, field) * 1.5**k})) for k in range(14)]
    for name in ("tpot_s", "tok_s_per_gpu"):
        assert np.all(np.diff([np.log1p(getattr(e, name) + 0 * c.gpus) for e in runs], axis=0) >= -1e-12), name
    assert np.all(np.diff([e.memory.total for e in runs], axis=0) > 0)


@given(systems())
def test_the_causes_add_up_to_the_step(system):
    step = estimate(system, mixed(system)).step
    causes = step.causes()
    assert sum(causes.values()) == pytest.approx(step.time_s)
    assert all(np.all(seconds > -1e-12) for seconds in causes.values())


@pytest.mark.parametrize("name", catalog.names("models"))
def test_one_gpu_holds_all_the_parameters(name):
    system = System(catalog.model(name), catalog.gpu("h100"), catalog.engine("vllm"), "decode", catalog.profile())
    wide = system.replace(model=system.model.replace(precision=type(system.precision)()))
    memory = estimate(wide, Candidates(np.ones(1), np.ones(1), batch_per_gpu=1.0)).memory
    params = system.model.total_params + system.model.vision_params
    assert memory.expert_weights + memory.other_weights == pytest.approx(2 * params, rel=1e-3)


@pytest.mark.parametrize("count", [2, 8, 72, 320])
def test_expected_max_matches_a_simulation(count):
    simulated = np.random.default_rng(0).normal(size=(20_000, count)).max(axis=1).mean()
    assert routing.expected_max(count) == pytest.approx(simulated, abs=0.05)


def test_copies_per_node_match_a_simulation_of_group_limited_routing():
    model = catalog.model("deepseek-v3")
    rng = np.random.default_rng(0)
    picked = rng.random((20_000, 8)).argsort(axis=1)[:, :4]
    nodes = np.take_along_axis(picked, rng.integers(4, size=(20_000, 8)), axis=1) // 2
    remote = sum((nodes == node).any(axis=1).mean() for node in (1, 2, 3))
    assert routing.node_limited_copies(model, np.array(4.0)) == pytest.approx(remote, rel=0.01)
    assert remote < routing.deduplicated_copies(8, 4)


def test_uniform_routing_touches_the_known_share_of_experts():
    assert routing.touched_share(32 * 8 / 256, 0.0) == pytest.approx(1 - (1 - 8 / 256) ** 32, rel=0.01)


def test_a_draft_counts_only_after_all_before_it():
    system = System(
        catalog.model("deepseek-v3"), catalog.gpu("h800"), catalog.engine("sglang"), "decode", catalog.profile()
    )
    assert system.replace(acceptance=(0.8, 0.5)).accept_length(np.arange(4)) == pytest.approx([1, 1.8, 2.2, 2.4])


def test_a_coefficient_applies_only_within_its_scope():
    assert scaled_parameters("fused_memory@amd+int4", {"amd", "int4", "vllm"}) == ["fused_memory"]
    assert parameters_for({"latency@amd+int4": 2.0}, {"amd", "fp8"}) == Parameters()


def test_the_shipped_coefficients_are_few_and_name_no_model():
    coefficients = catalog.profile().coefficients
    assert 0 < len(coefficients) <= 100
    scopes = {tag for name in coefficients for tag in name.partition("@")[2].split("+")}
    assert not scopes & {*catalog.names("models"), *catalog.names("gpus")}


def test_each_shipped_coefficient_moves_one_family_of_operators():
    assert not {name.partition("@")[0] for name in catalog.profile().coefficients} & {
        "all",
        "latency",
        "compute",
        "memory",
    }


@pytest.mark.parametrize("engine", ["sglang", "vllm", "trtllm"])
@pytest.mark.parametrize("gpu", ["h800", "h20", "b200", "gb300"])
def test_the_shipped_coefficients_keep_a_timed_kernel_near_its_timing(gpu, engine):
    for model in map(catalog.model, ("deepseek-v3", "glm-5", "gpt-oss-120b", "qwen3.5-397b-a17b")):
        system = System(model, catalog.gpu(gpu), catalog.engine(engine), "decode", catalog.profile())
        factors = [getattr(system.parameters, name) for name in timed_parameters(system)]
        assert 1 / 1.32 < min(factors) <= max(factors) < 1.32
