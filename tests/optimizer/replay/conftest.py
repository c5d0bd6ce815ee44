import pytest

from costmodel import catalog
from costmodel.candidates import Candidates
from costmodel.deployment import Deployment, Pool
from costmodel.specs.workload import Workload
from costmodel.system import System
from optimizer.replay.cluster import Cluster

WORKLOAD = Workload.fixed(1000, 100)


def make_pool(phase, instances=1, gpus=1, acceptance=(), **fields):
    """Of Qwen3-30B-A3B on H800s."""
    specs = catalog.model("qwen3-30b-a3b"), catalog.gpu("h800"), catalog.engine("sglang")
    system = System(*specs, phase, catalog.profile(), acceptance=acceptance)
    usual = {"gpus": gpus, "ep": gpus, "attention_tp": 1, "draft_tokens": 0}
    usual |= {"batch_per_gpu": 16, "tokens_per_gpu": 4096, "accept_length": float("nan")}
    return Pool(system, Candidates(**usual | fields, splits_prompts=system.role.sends_cache), instances)


@pytest.fixture(scope="session")
def pool():
    return make_pool


@pytest.fixture(scope="session")
def cluster():
    return lambda *pools, workload=WORKLOAD: Cluster.of(Deployment(pools), workload)
