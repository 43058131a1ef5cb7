"""Small, quick configs of real algorithms, and the user's code that they run."""

from contextlib import contextmanager

import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.algorithms.ppo import PPOConfig

from leakguard.rllib import RLlibLeakGuard

STEPS = 16


def on_stack(config, stack, *callbacks):
    new = stack == "new"
    return config.api_stack(
        enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new
    ).callbacks(list(callbacks) if new else make_multi_callbacks(callbacks))


def ppo(stack, *callbacks, runners=0, env="CartPole-v1"):
    config = (
        on_stack(PPOConfig(), stack, *callbacks)
        .environment(env)
        .env_runners(num_env_runners=runners)
        .training(train_batch_size=STEPS * max(runners, 1), minibatch_size=STEPS, num_epochs=1)
        .debugging(seed=0)
    )
    if stack == "new":
        return config.rl_module(model_config={"fcnet_hiddens": [8]})
    return config.training(model={"fcnet_hiddens": [8]})


def with_remote_learner(config, learner_class):
    config.learners(num_learners=1)
    config._learner_class = learner_class  # Versions of Ray disagree on which method sets it.
    return config


def guard(folder, **settings):
    return RLlibLeakGuard.with_settings(output_dir=folder, **settings)


@contextmanager
def built(config):
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def train(algorithm, iterations):
    """The guard's numbers in each result."""
    return [algorithm.train().get("leakguard") for _ in range(iterations)]


def weights(algorithm):
    import tree

    return np.concatenate([np.ravel(each) for each in tree.flatten(algorithm.get_weights())])


class LeakyEnv(CartPoleEnv):
    """On one runner, keeps 1 MiB and 16 tensors in each iteration."""

    def __init__(self, config):
        super().__init__()
        self.leaks = config.worker_index == config.get("leaky_runner", 0)
        self.history = []

    def step(self, action):
        if self.leaks:
            self.history.append(torch.ones((1 << 20) // STEPS // 4))
        return super().step(action)
