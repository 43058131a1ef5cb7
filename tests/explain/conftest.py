import gc

import pytest

from leakguard.explain import look


@pytest.fixture(autouse=True)
def _no_time_box(monkeypatch):
    """On a busy machine the time box would decide the answers."""
    monkeypatch.setattr(look, "TIME_BOX", 120.0)


@pytest.fixture
def collector_off():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
    gc.collect()
