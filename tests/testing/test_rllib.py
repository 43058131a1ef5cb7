import json
import threading
from pathlib import Path

import pytest
import ray
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

from leakguard.testing import TooShortToTell, check_leaks
from tests.rllib.configs import on_stack
from tests.support import python


def test_a_leak_is_found_unfixed_and_nothing_is_left(local_only, tmp_path):
    done = python(Path(__file__).with_name("own_ray.py"), cwd=tmp_path)
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["kinds"] == ["autograd-graph"]
    assert "self.total = self.total +" in seen["text"]
    assert seen["after"] == seen["before"]


def test_a_healthy_old_stack_config_passes_with_its_callbacks(cluster):
    results = []

    class Mine(DefaultCallbacks):
        def on_train_result(self, **kwargs):
            results.append(1)

    config = on_stack(APPOConfig(), "old", Mine).environment("CartPole-v1")
    threads = set(threading.enumerate())
    evidence = check_leaks(config.training(model={"fcnet_hiddens": [8]}), seconds=500, max_steps=1)
    assert evidence.iterations == len(results) >= 90
    assert evidence.steps >= 90 * 64
    assert evidence.episodes > 0
    assert ray.is_initialized()
    assert not [t for t in set(threading.enumerate()) - threads if "rllib" in type(t).__module__]


def test_a_budget_too_short_for_the_algorithm_does_not_pass(cluster):
    config = PPOConfig().environment("CartPole-v1").evaluation(evaluation_interval=1)
    with pytest.raises(TooShortToTell, match="too short to tell: only"):
        check_leaks(config, seconds=0.1)


def test_a_multi_agent_env_is_played():
    evidence = check_leaks(
        MultiAgentCartPole, env_config={"num_agents": 2}, seconds=500, max_steps=4500
    )
    assert evidence.episodes > 10
