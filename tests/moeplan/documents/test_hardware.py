from pathlib import Path

import pytest

from costmodel import catalog
from costmodel.errors import InputError
from moeplan.documents.hardware import resolve_gpu


@pytest.fixture
def gpu(tmp_path):
    def read(content):
        (tmp_path / "mine.toml").write_text(content)
        return resolve_gpu(str(tmp_path / "mine.toml"))

    return read


def test_a_file_of_format_1_still_opens():
    changes = {"name": "h800-roce", "memory_gib": 79.5, "nic_gb_s": 25, "nic_latency_us": 5.6, "domain_gpus": 16}
    sample = Path(__file__).parents[2] / "samples/hardware-v1.toml"
    assert resolve_gpu(str(sample)) == resolve_gpu("H800").replace(network="roce", **changes)


@pytest.mark.parametrize("name", catalog.names("gpus"))
def test_a_preset_is_a_valid_hardware_file(gpu, name):
    content = (catalog.PRESETS / "gpus" / f"{name}.toml").read_text()
    assert gpu(content) == gpu(f'BASE = "{name.upper()}"') == catalog.gpu(name).replace(name="mine")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("netwrk = 1", "Did you mean 'network'"),
        ('network = "ethernet"', "infiniband, roce"),
        ('network = "roce"\nnic_latency_us = 4', "Keep one"),
        ('kernels = "volta"', "hopper"),
        ("format_version = 2", "Upgrade"),
        ("nic_gb_s = -1", "nic_gb_s is -1"),
        ("nic_gb_s = true", "nic_gb_s cannot be true"),
        ("domain_gpus = 12", "whole nodes"),
        ("[gpu]\nsms = 1", "no sections"),
    ],
)
def test_faults_are_named(gpu, line, cause):
    with pytest.raises(InputError, match=cause):
        gpu(f'base = "h800"\n{line}')


def test_without_a_base_every_field_is_needed(gpu):
    with pytest.raises(InputError, match="memory_gib is missing"):
        gpu('kernels = "hopper"')


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(InputError, match=r"unknown GPU 'h900'.*gb200"):
        resolve_gpu("h900")
