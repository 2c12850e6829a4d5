"""These tests need the `frameworks` extra, and are run by name: `pytest tests/frameworks`."""

import pytest
import torch.distributed as dist

from tests.support.fixtures import leaves_nothing_behind, path  # noqa: F401


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()
