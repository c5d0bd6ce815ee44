import pytest

from costmodel import catalog
from costmodel.specs.workload import Workload
from costmodel.system import System
from studies.pools import Pool
from studies.replay.cluster import Cluster

WORKLOAD = Workload.fixed(1000, 100)


def make_pool(phase, instances=1, gpus=1, **fields):
    """Of Qwen3-30B-A3B on H800s. What a plan only reports is left blank."""
    layout = {"phase": phase, "instances": instances, "gpus": gpus, "ep": gpus, "dp": gpus, "draft_tokens": 0}
    load = {
        "batch_per_gpu": None if phase == "prefill" else 16,
        "tokens_per_gpu": None if phase == "decode" else 4096,
    }
    return Pool.model_construct(attention_tp=1, **layout | load | fields)


@pytest.fixture(scope="session")
def pool():
    return make_pool


@pytest.fixture(scope="session")
def cluster():
    def make(*pools, workload=WORKLOAD, acceptance=()):
        specs = catalog.model("qwen3-30b-a3b"), catalog.gpu("h800"), catalog.engine("sglang")
        systems = {p.phase: System(*specs, p.phase, catalog.profile()) for p in pools}
        return Cluster.of(pools, systems, workload, acceptance)

    return make
