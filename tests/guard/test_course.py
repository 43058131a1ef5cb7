"""When a process is due to be restarted, on made-up readings."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leakguard.guard.course import Course
from leakguard.guard.rescue import LEAD
from leakguard.guard.watcher import Reading
from leakguard.records.finding import Finding
from leakguard.records.limit import Limit
from leakguard.records.sample import Sample
from tests.support import MIB

LEAK = Finding("p", "leak", "native", "")


def live(iterations, limit, rate, fresh=lambda used: 500 * MIB, node=None, findings=()):
    """The iterations at which it is restarted, one reading late, and the most that it held."""
    course, used, peak, restarts = Course(limit), 500 * MIB, 0, []
    for iteration in range(1, iterations + 1):
        before, used = used, used + rate(iteration)
        peak = max(peak, used)
        limits = (Limit("the node's memory", node, before, "node"),) if node else ()
        sample = Sample("p", len(restarts), iteration, iteration, private_bytes=before)
        course.follow(Reading(sample, findings, limits))
        squeeze = course.squeeze()
        if squeeze and squeeze.readings_left <= LEAD and course.is_worth_restarting():
            course = Course(limit, course.hand_on("restart", "restarts", iteration))
            used = fresh(used)
            restarts.append(iteration)
    return restarts, peak, course


@given(st.integers(1, 40), st.integers(900, 4000), st.booleans(), st.booleans())
def test_a_steady_leak_stays_under_the_limit_and_uses_most_of_it(mib, size, own, known):
    limit, node = (size * MIB, None) if own else (None, size * MIB)
    options = {"node": node, "findings": (LEAK,) * known}
    restarts, peak, _ = live(3 * size // mib, limit, lambda _: mib * MIB, **options)
    assert restarts
    assert (size - 200 - 4 * mib) * MIB <= peak < size * MIB


def test_a_leak_in_steps_is_restarted_before_the_step_that_would_pass_the_limit():
    def rate(iteration):
        return 150 * MIB * (iteration % 10 == 0)

    restarts, peak, _ = live(300, 1300 * MIB, rate, findings=(LEAK,))
    assert len(restarts) > 3
    assert peak < 1300 * MIB


@pytest.mark.parametrize("room", range(5000, 6000, 200))
def test_steps_that_are_far_apart_are_foreseen_too(room):
    def rate(iteration):
        return 1000 * MIB * (iteration % 50 == 0)

    restarts, peak, _ = live(900, None, rate, node=room * MIB, findings=(LEAK,))
    assert len(restarts) > 2
    assert peak < room * MIB


def test_two_jumps_of_a_warm_up_are_forgotten():
    def rate(iteration):
        return 600 * MIB if iteration in (3, 6) else MIB

    restarts, peak, _ = live(1400, 3000 * MIB, rate, findings=(LEAK,))
    assert len(restarts) == 1
    assert 2800 * MIB < peak < 3000 * MIB


def test_a_process_that_is_only_large_is_not_restarted():
    assert live(500, 400 * MIB, lambda _: 10_000)[0] == []


def test_without_a_limit_of_the_users_nothing_is_restarted_far_from_a_kill():
    assert live(1000, None, lambda _: MIB, node=4000 * MIB, findings=(LEAK,))[0] == []


def test_restarts_that_free_nothing_back_off_and_end():
    restarts, _, course = live(2000, 800 * MIB, lambda _: 10 * MIB, fresh=lambda used: used)
    assert len(restarts) == 3
    assert restarts[2] - restarts[1] > restarts[1] - restarts[0]
    (finding,) = course.last.findings
    assert finding.verdict == "leak"
    assert "did not help" in finding.fixes[0].action


@pytest.mark.parametrize("rises", [[0, 3000], [2000, -2000] * 20, [500, 500, 500, -1500] * 10])
def test_a_jump_or_a_sawtooth_far_from_the_limit_restarts_nothing(rises):
    def rate(iteration):
        return MIB * rises[iteration - 1] if iteration <= len(rises) else 0

    assert live(60, 6000 * MIB, rate)[0] == []


def test_a_good_restart_forgives_the_poor_ones_before_it():
    frees = itertools.cycle([False, True])
    restarts, _, _ = live(
        1000, 800 * MIB, lambda _: 10 * MIB, lambda used: 500 * MIB if next(frees) else used
    )
    assert len(restarts) > 20
