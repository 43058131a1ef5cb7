"""The look from another thread, while the program goes on."""

import functools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from leakguard.explain import frames, look, standstill, tf_state
from leakguard.probes.tensors import instances
from tests.explain.looking import block, only_cause
from tests.support import MIB

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 hides others' locals")


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine these limits would decide whether the main thread is held."""
    monkeypatch.setattr(standstill, "ARRIVAL", 120.0)
    monkeypatch.setattr(standstill, "LONGEST_HOLD", 120.0)


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def beside(work, other):
    """Repeats `work` on this thread until `other` has ended on another, and gives its result."""
    results = []
    thread = threading.Thread(target=lambda: results.append(other()))
    thread.start()
    while thread.is_alive():
        work()
    (result,) = results
    return result


def take(roots):
    with look.pause():
        return look.take(lambda: roots).table


@pytest.mark.usefixtures("patient")
def test_the_main_thread_never_meets_our_references():
    np = pytest.importorskip("numpy")
    state = SimpleNamespace(array=np.ones(1000), data=bytearray(8), view=None)

    def work():
        local = np.ones(4)
        for size in range(1000, 1200):
            state.view = memoryview(state.data)
            state.array.resize(size)
            local.resize(size)
            state.view = None
            state.data.append(0)

    tables = beside(work, lambda: [take({"state": state}) for _ in range(4)])
    assert all("state.array" in table.entries for table in tables)


@pytest.mark.usefixtures("patient")
def test_an_interrupt_reaches_the_main_thread_while_it_is_held():
    laps = set()

    def hold():
        while not laps:
            pass
        with standstill.main_thread_held():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def interrupt(*_):
        raise KeyboardInterrupt

    def spin():
        while True:
            laps.add(1)

    before = signal.signal(signal.SIGUSR1, interrupt)
    thread = threading.Thread(target=hold)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            spin()
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, before)


def test_a_main_thread_in_native_code_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(standstill, "ARRIVAL", 0.0)
    read, write = os.pipe()

    def hold_often():
        for _ in range(100):  # More than Python's queue of pending calls has room for.
            with standstill.main_thread_held():
                pass
        os.write(write, b"x")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold_often)
        assert os.read(read, 1) == b"x"
    os.close(read)
    os.close(write)
    monkeypatch.setattr(standstill, "ARRIVAL", 120.0)

    def is_held():
        with standstill.main_thread_held():
            return standstill.is_held()

    assert beside(int, is_held)


@pytest.mark.usefixtures("eager_switching")
def test_the_variables_of_a_running_frame_are_never_changed():
    def work():
        counter = 0
        for step in range(2000):
            counter = counter + 1
            view = sys._getframe().f_locals
            assert view.get("counter") == counter == step + 1
            del view

    def read():
        return sum("counter" in found for _ in range(300) for _, found in frames.running())

    while not beside(work, read):
        pass


@pytest.mark.usefixtures("eager_switching")
def test_a_tuple_that_is_being_built_is_not_held():
    class Wanted:
        pass

    kept = [Wanted() for _ in range(5000)]
    found = beside(
        lambda: tuple(Wanted for _ in range(15)),
        lambda: [len(instances([Wanted])) for _ in range(3)],
    )
    assert found == [len(kept)] * 3


def test_saved_tensors_are_not_read_during_a_backward_pass():
    torch = pytest.importorskip("torch")
    weight = torch.ones(1, requires_grad=True)
    losses = [(torch.ones(MIB // 4) * weight).sum()]
    inside, may_go_on = threading.Event(), threading.Event()

    def hook(_):
        inside.set()
        may_go_on.wait()

    other = weight * 2
    other.register_hook(hook)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(other.backward)
        inside.wait()
        try:
            during = take({"losses": losses})
        finally:
            may_go_on.set()
    assert during.partial
    assert not any(entry.graph for entry in during.entries.values())
    assert take({"losses": losses}).entries["losses"].graph > MIB


def test_the_layers_that_keras_names_on_other_threads_count(monkeypatch):
    tracker = threading.local()
    tracker.object_name_uids = {"dense": 3}
    monkeypatch.setitem(
        sys.modules, tf_state._KERAS_STATE, SimpleNamespace(GLOBAL_STATE_TRACKER=tracker)
    )
    monkeypatch.delitem(sys.modules, tf_state._LEGACY_KERAS, raising=False)
    assert beside(int, tf_state.keras_objects_named) == 3


class Learner:
    def __init__(self):
        self.stats = {"rewards": [], "frames": []}

    def score(self):
        self.stats["rewards"].append(len(self.stats))

    @functools.singledispatch  # A library's wrapper.
    def learn(self):
        self.stats["frames"].append(block())


def test_the_line_is_found_from_bytecode_when_the_tracer_sees_nothing():
    learner = Learner()
    with ThreadPoolExecutor(1) as pool:
        cause = only_cause(lambda: pool.submit(learner.learn).result(), {"learner": learner})
    assert cause.holder == "learner.stats['frames']"
    assert cause.source_text == 'self.stats["frames"].append(block())'
