from tests.explain.conftest import _no_time_box, _small_heap, collector_off  # noqa: F401
