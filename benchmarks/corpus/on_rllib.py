"""Runs a case's RLlib algorithm with the guard attached, as cheaply as RLlib allows."""

from abc import ABCMeta
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedReplayBuffer

from benchmarks.corpus.harness import Run
from leakguard.bridge.embedded import embedded_ray

STEPS = 64
"""Env steps in an iteration."""


class WideCartPole(gym.ObservationWrapper):
    def __init__(self, config: object = None) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4096,), np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.tile(observation, 1024)


class _SearchableClass(ABCMeta):
    def __contains__(cls, text: str) -> bool:
        return text in cls.__name__


class OldStackBuffer(MultiAgentPrioritizedReplayBuffer, metaclass=_SearchableClass):
    """Ray 2.61's old stack turns a buffer's name into its class, and then searches it as text."""


def small(config: AlgorithmConfig, old_stack: bool = False) -> AlgorithmConfig:
    config = (
        config.environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=STEPS)
    )
    if old_stack:
        return config.api_stack(
            enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
        ).training(train_batch_size=STEPS, model={"fcnet_hiddens": [16]})
    return config.training(train_batch_size_per_learner=STEPS).rl_module(
        model_config=DefaultModelConfig(fcnet_hiddens=[16])
    )


def small_ppo(old_stack: bool = False) -> AlgorithmConfig:
    return small(PPOConfig(), old_stack).training(minibatch_size=STEPS, num_epochs=1)


def small_dqn(capacity: int, old_stack: bool = False) -> AlgorithmConfig:
    """DQN with observations of 16 KiB, so that an iteration stores 1 MiB of them."""
    buffer = OldStackBuffer if old_stack else "PrioritizedEpisodeReplayBuffer"
    return (
        small(DQNConfig(), old_stack)
        .environment(WideCartPole)
        .env_runners(rollout_fragment_length=STEPS)
        .training(
            replay_buffer_config={"type": buffer, "capacity": capacity},
            num_steps_sampled_before_learning_starts=STEPS,
            hiddens=[16],
        )
    )


def train(
    run: Run, config: AlgorithmConfig, iterations: int, *callbacks: type
) -> Iterator[Algorithm]:
    """Yields the algorithm after each iteration."""
    if run.guarded:
        from leakguard.rllib import RLlibLeakGuard

        callbacks = (*callbacks, RLlibLeakGuard.with_settings(**run.settings()))
    if len(callbacks) == 1:
        config.callbacks(callbacks[0])
    elif callbacks and config.enable_env_runner_and_connector_v2:
        config.callbacks(list(callbacks))
    elif callbacks:
        config.callbacks(make_multi_callbacks(list(callbacks)))
    # IMPALA has a remote learner, and waits for ever if the runners leave it no slot.
    with embedded_ray(num_cpus=config.num_env_runners + 1):
        algorithm = config.debugging(seed=run.seed).build_algo()
        try:
            for _ in range(iterations):
                algorithm.train()
                run.tick()
                yield algorithm
        finally:
            algorithm.stop()


def finish(run: Run, config: AlgorithmConfig, iterations: int, *callbacks: type) -> None:
    for _ in train(run, config, iterations, *callbacks):
        pass
