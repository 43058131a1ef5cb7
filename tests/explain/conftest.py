import gc

import pytest

from leakguard.explain import look, roots


@pytest.fixture(autouse=True)
def _no_time_box(monkeypatch):
    """On a busy machine the time box would decide the answers."""
    monkeypatch.setattr(look, "TIME_BOX", 120.0)


@pytest.fixture(autouse=True)
def _small_heap(request, monkeypatch):
    """Walking torch, TensorFlow and Ray three times a test is left to the tests marked for it."""
    if "whole_heap" in request.fixturenames:
        return
    discover = roots.discover

    def without_libraries():
        found = discover()
        found.libraries.clear()
        return found

    monkeypatch.setattr(roots, "discover", without_libraries)


@pytest.fixture
def whole_heap():
    pass


@pytest.fixture
def collector_off():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
    gc.collect()
