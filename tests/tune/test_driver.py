import pytest

from leakguard import Finding
from leakguard.guard.outlook import Claim
from leakguard.tune.driver import TrialCost
from tests.support import KIB, MIB


def claim(owner, bytes_per_second):
    return Claim(Finding("driver", "leak", "python-object", "", owner=owner), bytes_per_second)


@pytest.mark.parametrize(
    ("owner", "rate", "kinds"),
    [("ray", KIB, []), ("ray", 50 * KIB, ["tune-driver"]), ("user", KIB, ["python-object"])],
)
def test_tunes_own_upkeep_is_reported_only_when_it_is_fast(owner, rate, kinds):
    assert [each.finding.kind for each in TrialCost(1).revise([claim(owner, rate)])] == kinds


@pytest.mark.parametrize(("trimming", "verdict"), [(True, "bounded"), (False, "leak")])
def test_what_trimmed_trials_leave_is_bounded_by_their_number(trimming, verdict):
    cost = TrialCost(1000)
    cost.trimming = trimming
    for trial in range(100):
        cost.add(str(trial), trial, 400 * MIB + trial * MIB, 0 if trimming else MIB // 2)
    (found,) = cost.revise([claim("ray", MIB)])
    assert (found.finding.kind, found.finding.verdict) == ("tune-driver", verdict)
    assert found.finding.bytes_per_iteration == pytest.approx(MIB)
    assert found.bytes_to_go == (900 * MIB if trimming else None)
