"""Both callbacks, and RLlib's alone, under Tune."""

import os
import time

import pyarrow.fs
import pytest
from ray import tune

from leakguard.rllib import RLlibLeakGuard
from leakguard.tune import LeakStopper, TuneLeakGuard
from tests.rllib.configs import LeakyEnv, ppo
from tests.support import RLLIB_KEYS, TUNE_KEYS, findings, keys, ours, python, samples

pytestmark = pytest.mark.usefixtures("cluster")


def leaky(stack):
    return ppo(stack, RLlibLeakGuard, env=LeakyEnv).debugging(seed=tune.grid_search([1, 2]))


def test_a_leak_in_two_trials_is_told_once_on_the_driver_and_stops_them(tmp_path, capsys):
    told = []
    analysis = tune.run(
        "PPO",
        config=leaky("new"),
        callbacks=[TuneLeakGuard(on_finding=told.append)],
        stop=tune.stopper.CombinedStopper(LeakStopper(2), tune.stopper.MaximumIterationStopper(60)),
        # Not a local filesystem to Ray or to leakguard, so it is written as a bucket is.
        storage_path="bucket",
        storage_filesystem=pyarrow.fs.SubTreeFileSystem(
            str(tmp_path), pyarrow.fs.LocalFileSystem()
        ),
        verbose=0,
    )
    for trial in analysis.trials:
        assert trial.last_result["training_iteration"] <= 32
        assert keys(trial.last_result["leakguard"]) == TUNE_KEYS | RLLIB_KEYS
        assert trial.last_result["leakguard"]["leaks"] == 1
        assert samples(tmp_path / trial.path, "algorithm")
    (finding,) = findings(tmp_path)
    assert (finding.holder, finding.count) == ("env.unwrapped.history", 2)
    assert finding.trial in {trial.trial_id for trial in analysis.trials}
    assert [each.cause for each in told] == [finding.cause]
    assert len(ours(capsys.readouterr().err)) == 2


def test_without_tunes_guard_one_trial_prints_it(tmp_path, capfd, without_leakguard):
    options = {"storage_path": str(tmp_path), "name": "alone", "checkpoint_at_end": True}
    tune.run("PPO", config=leaky("old"), stop={"training_iteration": 30}, verbose=0, **options)
    console = ""
    while not ours(console := console + capfd.readouterr().err):
        time.sleep(0.2)  # Ray forwards a trial's output with a delay.
    assert [each.count for each in findings(tmp_path)] == [2]
    (message,) = ours(console + capfd.readouterr().err)
    assert "repeated" not in message

    code = """
import sys
from ray import tune
print(len(tune.ExperimentAnalysis(sys.argv[1]).dataframe()))
"""
    # The env is this suite's own, and is not what is being tested.
    stub = tmp_path / "hidden" / "tests" / "rllib"
    stub.mkdir(parents=True)
    (stub / "configs.py").write_text("class LeakyEnv: ...")
    assert (
        python("-c", code, tmp_path / "alone", cwd=tmp_path, env=without_leakguard).stdout == "2\n"
    )


def test_a_variable_set_in_the_driver_reaches_workers_that_started_without_it(
    tmp_path, monkeypatch
):
    def last_result():
        config = ppo("new", RLlibLeakGuard)
        options = {"stop": {"training_iteration": 1}, "storage_path": str(tmp_path), "verbose": 0}
        return tune.run("PPO", config=config, **options).trials[0].last_result

    monkeypatch.setenv("LEAKGUARD_MODE", "off")
    assert "leakguard" not in last_result()
    del os.environ["LEAKGUARD_MODE"]
    assert keys(last_result()["leakguard"]) == RLLIB_KEYS
