import copy
import json
import os
import pickle
from collections import deque

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakguard.fixes.saved_state import shelved_state
from leakguard.fixes.shelf import Shelf
from leakguard.fixes.trial_history import SplitMetrics, shelved_metrics

numbers = st.floats(allow_nan=False) | st.integers() | st.booleans()
histories = st.dictionaries(st.text() | st.integers(), st.dictionaries(st.text(), numbers))
HISTORY = {"loss": {"max": 2.0, "min": 1.0}, "step": {"max": 9, "min": 1}}


def split_metrics(shelf, metrics):
    split = SplitMetrics(shelf, copy.deepcopy(metrics))
    split.sweep(list(metrics)[1::2])
    return split


either = pytest.mark.parametrize("shelve", [shelved_metrics, split_metrics])


@either
@settings(max_examples=40)
@given(st.lists(histories, max_size=4))
def test_a_shelved_history_is_the_same_to_every_reader(shelve, originals):
    shelf = Shelf()
    for original, shelved in [(each, shelve(shelf, each)) for each in originals]:
        assert json.dumps(shelved) == json.dumps(original)
        assert shelved == original
        assert original == shelved
        assert not shelved != original  # noqa: SIM202
        assert repr(shelved) == repr(original)
        assert list(reversed(shelved)) == list(reversed(original))
        assert (len(shelved), shelved.get("no such key")) == (len(original), None)
        copies = dict(shelved), {**shelved}, {} | shelved, shelved | {}, copy.deepcopy(shelved)
        assert all(type(each) is dict and each == original for each in copies)
        assert json.dumps(shelved, indent=2) == json.dumps(original, indent=2)


@either
def test_types_survive_and_pandas_reads_it(shelve):
    odd = {"a": {"5": deque([np.float32(0.1), np.int8(3)], maxlen=5)}}
    assert pickle.dumps(shelve(Shelf(), odd)["a"]) == pickle.dumps(odd["a"])
    assert pd.DataFrame(shelve(Shelf(), HISTORY)).equals(pd.DataFrame(HISTORY))


@either
def test_writes_last(shelve):
    shelved = shelve(Shelf(), HISTORY)
    shelved["new"] = {"max": 0}
    shelved["loss"]["max"] = 5.0
    del shelved["step"]
    assert shelved == {"loss": {"max": 5.0, "min": 1.0}, "new": {"max": 0}}
    assert shelved.popitem() == ("new", {"max": 0})


def test_a_key_that_is_reported_again_is_changed_in_place_and_then_stays_in_memory():
    shelf = Shelf()
    split = SplitMetrics(shelf, copy.deepcopy(HISTORY))
    split.sweep(())
    size = shelf.size
    split["loss"]["max"] = 3.0
    assert split["step"] == HISTORY["step"]
    split.sweep(())
    assert (split.shelved, shelf.size) == (1, size)
    assert split == HISTORY | {"loss": {"max": 3.0, "min": 1.0}}


@given(st.tuples(st.text(), st.text()))
def test_a_shelved_state_is_saved_as_the_original(state):
    shelved = shelved_state(Shelf(), map(list, state))
    assert json.dumps([shelved]) == json.dumps([state])
    assert "".join(json.JSONEncoder().iterencode([shelved])) == json.dumps([state])


def test_pickles_do_not_name_leakguard():
    shelf = Shelf()
    data = pickle.dumps(
        [shelved_metrics(shelf, HISTORY), split_metrics(shelf, HISTORY), shelved_state(shelf, "ab")]
    )
    assert b"leakguard" not in data
    assert pickle.loads(data) == [HISTORY, HISTORY, ("a", "b")]


def test_the_file_lives_as_long_as_its_last_stand_in():
    shelf = Shelf()
    descriptor, shelved = shelf._descriptor, shelved_metrics(shelf, HISTORY)
    del shelf
    assert shelved == HISTORY
    del shelved
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
