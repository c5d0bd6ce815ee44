import pytest

from costmodel import catalog
from costmodel.errors import InputError
from moeplan.api.export import LAUNCHERS, TARGETS, launch_files
from moeplan.launch.reading.reader import read_running

FIELDS = "phase", "gpus", "ep", "attention_tp", "pp", "cp", "microbatches", "redundant_experts", "tokens_per_gpu"


@pytest.mark.parametrize("engine", LAUNCHERS)
@pytest.mark.parametrize("name", ["plain", "shared node", "tp over nodes"])
def test_an_export_gives_back_the_plans_pools(planned, tmp_path, name, engine):
    plan = planned(name, engine)
    exported = 0
    for target in TARGETS:
        try:
            launch_files(plan, target=target).save(tmp_path / target)
        except InputError:
            continue
        exported += 1
        running = read_running([tmp_path / target], {}, catalog.gpu("h200"))
        assert running.unread_flags == []
        for read, pool in zip(running.pools, plan.pools, strict=True):
            fields = (*FIELDS, "batch_per_gpu", "draft_tokens") if pool.role.decodes else FIELDS
            assert (read.engine, read.instances) == (engine, pool.instances)
            expected = [getattr(pool, field) for field in fields]
            assert [getattr(read.settings, field) for field in fields] == expected, target
    assert exported >= 3
