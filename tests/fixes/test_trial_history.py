import copy
import json
import os
import pickle
from collections import deque

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakguard.fixes.trial_history import Shelf

numbers = st.floats(allow_nan=False) | st.integers() | st.booleans()
histories = st.dictionaries(st.text() | st.integers(), st.dictionaries(st.text(), numbers))
HISTORY = {"loss": {"max": 2.0, "min": 1.0}, "step": {"max": 9, "min": 1}}


@given(st.lists(histories, max_size=4))
def test_a_shelved_history_is_the_same_to_every_reader(originals):
    shelf = Shelf()
    for original, shelved in [(each, shelf.put_metrics(each)) for each in originals]:
        assert shelved == original
        assert original == shelved
        assert not shelved != original  # noqa: SIM202
        assert repr(shelved) == repr(original)
        assert list(reversed(shelved)) == list(reversed(original))
        assert (len(shelved), shelved.get("no such key")) == (len(original), None)
        copies = dict(shelved), {**shelved}, {} | shelved, shelved | {}, copy.deepcopy(shelved)
        assert all(type(each) is dict and each == original for each in copies)
        assert json.dumps(shelved) == json.dumps(original)
        assert json.dumps(shelved, indent=2) == json.dumps(original, indent=2)


def test_types_survive_and_pandas_reads_it():
    odd = {"a": {"5": deque([np.float32(0.1), np.int8(3)], maxlen=5)}}
    assert pickle.dumps(Shelf().put_metrics(odd)["a"]) == pickle.dumps(odd["a"])
    assert pd.DataFrame(Shelf().put_metrics(HISTORY)).equals(pd.DataFrame(HISTORY))


def test_writes_last():
    shelved = Shelf().put_metrics(HISTORY)
    shelved["new"] = {"max": 0}
    shelved["loss"]["max"] = 5.0
    del shelved["step"]
    assert shelved == {"loss": {"max": 5.0, "min": 1.0}, "new": {"max": 0}}


@given(st.tuples(st.text(), st.text()))
def test_a_shelved_state_is_saved_as_the_original(state):
    shelved = Shelf().put_state(state)
    assert json.dumps([shelved]) == json.dumps([state])
    assert "".join(json.JSONEncoder().iterencode([shelved])) == json.dumps([state])


def test_pickles_do_not_name_leakguard():
    shelf = Shelf()
    data = pickle.dumps([shelf.put_metrics(HISTORY), shelf.put_state(("a", "b"))])
    assert b"leakguard" not in data
    assert pickle.loads(data) == [HISTORY, ("a", "b")]


def test_the_file_lives_as_long_as_its_last_stand_in():
    shelf = Shelf()
    descriptor, shelved = shelf._descriptor, shelf.put_metrics(HISTORY)
    del shelf
    assert shelved == HISTORY
    del shelved
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
