from textwrap import dedent

import pytest

from costmodel import catalog
from moeplan.launch.reading.reader import read_running


@pytest.fixture
def read(tmp_path_factory):
    """Writes one script, or files by their names, and reads their folder."""

    def written(files, gpu="h200", **variables):
        folder = tmp_path_factory.mktemp("launch")
        for name, text in ({"run.sh": files} if isinstance(files, str) else files).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(dedent(text).encode())
        return read_running([folder], variables, catalog.gpu(gpu))

    return written


def pool_text(pool):
    settings = pool.settings
    return f"{pool.instances} {settings.phase} {settings.gpus}/{settings.ep}/{settings.attention_tp}"


@pytest.fixture
def fleet(read):
    """The pools, each like `2 decode 16/16/1`."""

    def described(files, **options):
        return ", ".join(map(pool_text, read(files, **options).pools))

    return described
