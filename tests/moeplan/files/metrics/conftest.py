import pytest

from moeplan.files.metrics.reader import observe


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Saves pages under names such as `a.prom` or `decode=a.prom`, and observes them."""
    monkeypatch.chdir(tmp_path)

    def run(pages, phases=("aggregated",), **options):
        for source, page in pages.items():
            path = tmp_path / source.rpartition("=")[2]
            path.parent.mkdir(exist_ok=True)
            path.write_text(page)
        return observe(list(pages), None, "1h", phases, **options)

    return run
