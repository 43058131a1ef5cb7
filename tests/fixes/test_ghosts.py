import copy
import os
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakguard.failsafe import Fuse
from leakguard.fixes import ghosts as module
from leakguard.fixes.ghosts import Ghosts, away_of
from leakguard.fixes.shelf import Shelf

atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
values = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(atoms, inner)
)


class Owner:
    def __init__(self, data):
        self.data = data
        self.status = "done"


@pytest.fixture
def ghosts():
    return Ghosts(Shelf(), Fuse("shelving"))


def shelved(ghosts, make):
    owner = Owner(make())
    ghosts.shelve(owner, ("data",))
    assert away_of(owner)
    return owner


@settings(max_examples=50)
@given(st.dictionaries(atoms, values))
def test_what_comes_back_is_what_went(data):
    owner = shelved(Ghosts(Shelf(), Fuse("shelving")), lambda: copy.deepcopy(data))
    assert owner.status == "done"
    assert away_of(owner)
    assert repr(owner.data) == repr(data)
    assert type(owner) is Owner


@pytest.mark.parametrize("read", [vars, lambda owner: vars(copy.deepcopy(owner))])
def test_a_ghost_shows_nothing_of_itself(ghosts, read):
    assert read(shelved(ghosts, lambda: {"a": 1})) == {"data": {"a": 1}, "status": "done"}
    assert b"leakguard" not in pickle.dumps(shelved(ghosts, lambda: {"a": 1}))


def test_changes_last_and_reading_alone_writes_nothing(ghosts):
    owner = shelved(ghosts, lambda: {"list": [1]})
    owner.data["list"].append(2)
    ghosts.tidy()
    size = ghosts.shelf.size
    for _ in range(3):
        assert away_of(owner)
        assert owner.data == {"list": [1, 2]}
        ghosts.tidy()
    assert ghosts.shelf.size == size
    owner.data = {"new": 1}
    assert owner.data == {"new": 1}


@pytest.mark.parametrize("hold", [lambda owner: owner.data, vars])
def test_a_dict_stays_while_someone_holds_it(ghosts, hold):
    owner = Owner({"a": 1})
    held = hold(owner)
    ghosts.shelve(owner, ("data",))
    ghosts.tidy()
    assert hold(owner) is held
    del held
    ghosts.tidy()
    assert away_of(owner)


def test_shared_and_foreign_objects_keep_their_identity(ghosts):
    array = np.zeros(4)
    outside = [[1], {}, array, "x" * 2000, lambda: None, Owner({}), {1, 2}]
    key = Owner({})
    owner = shelved(ghosts, lambda: {"in": list(outside), "view": array[:2], key: 1})
    array[0] = 7
    assert all(a is b for a, b in zip(owner.data["in"], outside, strict=True))
    assert (owner.data["view"][0], owner.data[key]) == (7, 1)


def test_arrays_that_are_nobody_elses_go_to_the_shelf(ghosts):
    def result():
        return {"rays": np.frombuffer(b"x" * 5000, np.uint8), "own": np.ones(9), "f": np.float32(1)}

    owner = shelved(ghosts, result)
    assert away_of(owner).kept == ()
    assert repr(owner.data) == repr(result())
    assert [owner.data[name].flags.writeable for name in ("rays", "own")] == [False, True]


def test_two_names_for_one_dict_and_a_cycle(ghosts):
    owner = Owner({"loop": []})
    owner.same = owner.data
    owner.data["loop"].append(owner.data["loop"])
    ghosts.shelve(owner, ("data", "same", "missing"))
    assert away_of(owner)
    assert owner.same is owner.data
    assert owner.data["loop"][0] is owner.data["loop"]


@pytest.mark.parametrize(("burst", "awake"), [(100, range(20)), (0, [200])])
def test_reading_every_owner_keeps_few_in_memory_while_there_is_time(monkeypatch, burst, awake):
    monkeypatch.setattr(module, "_BURST_SECONDS", burst)
    ghosts = Ghosts(Shelf(), Fuse("shelving"))
    owners = [shelved(ghosts, lambda n=n: {"n": n}) for n in range(200)]
    assert [owner.data["n"] for owner in owners] == list(range(200))
    assert sum(not away_of(owner) for owner in owners) in awake


def test_owners_are_held_weakly(ghosts):
    owner = shelved(ghosts, lambda: {"a": 1})
    assert owner.data
    reference = weakref.ref(owner)
    del owner
    assert reference() is None


def test_a_full_disk_fails_no_read(ghosts, monkeypatch, caplog):
    owners = [shelved(ghosts, dict) for _ in range(30)]
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: 0)
    for owner in owners:
        owner.data["changed"] = True
    assert all(owner.data == {"changed": True} for owner in owners)
    assert caplog.text.count("is now off") == 1


def test_a_forked_child_does_not_write_to_its_parents_shelf(ghosts, monkeypatch):
    owner, size = shelved(ghosts, dict), ghosts.shelf.size
    monkeypatch.setattr(os, "getpid", lambda: -1)
    owner.data["changed"] = True
    ghosts.tidy()
    assert (ghosts.shelf.size, owner.data) == (size, {"changed": True})
