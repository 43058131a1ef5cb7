"""Replaces one env runner with a fresh one, through RLlib's own fault tolerance."""

import random
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

_SECONDS_TO_STOP = 15.0
_SECONDS_TO_START = 180.0


def restart_runner(algorithm: Any, process: str, iteration: int) -> None:
    """`process` is `env_runner:2` or `env_runner:eval-2`. It raises if no new runner starts, and
    RLlib then treats that one as any runner that has failed."""
    number = process.partition(":")[2]
    evaluates, index = number.startswith("eval-"), int(number.removeprefix("eval-"))
    group = algorithm.eval_env_runner_group if evaluates else algorithm.env_runner_group
    manager = group._worker_manager
    old = manager.actors()[index]
    config = _reseeded(group._remote_config, f"{process} {iteration}")
    state, counter = _retire(old, config.enable_env_runner_and_connector_v2)

    manager.set_actor_state(index, healthy=False)
    # Letting Ray restart it would use up the allowance that the user has set for real failures.
    ray.kill(old, no_restart=True)
    new = manager._actors[index] = group._make_worker(
        env_creator=group._env_creator,
        validate_env=None,
        worker_index=index,
        num_workers=manager.num_actors(),
        recreated_worker=True,
        config=config,
    )
    ray.get(new.ping.remote(), timeout=_SECONDS_TO_START)
    manager.set_actor_state(index, healthy=True)

    restored = algorithm.restore_env_runners(group)
    # RLlib restores from its local runner, which under IMPALA still has the initial weights.
    if state is not None:
        ray.get(new.__ray_call__.remote(_take_over, state, counter), timeout=_SECONDS_TO_START)
    elif config.enable_env_runner_and_connector_v2:
        group.sync_weights(
            from_worker_or_learner_group=algorithm.learner_group,
            to_worker_indices=[index],
            inference_only=True,
        )
    algorithm._make_on_env_runners_recreated_callbacks(
        config=algorithm.evaluation_config if evaluates else algorithm.config,
        env_runner_group=group,
        restored_env_runner_indices=restored,
    )


def _reseeded(config: Any, occasion: str) -> Any:
    """From its first seed, the runner would play its earlier episodes again."""
    if config.seed is None:
        return config
    config = config.copy(copy_frozen=False)
    config.seed = random.Random(f"{config.seed} {occasion}").randrange(1 << 30)
    config.freeze()
    return config


def _retire(runner: Any, has_state: bool) -> tuple[Any, str | None]:
    """Its weights and connector state, if it answers. Closing its envs ends their simulators."""
    state = counter = None
    with suppress(RayError):
        if has_state:
            state, counter = ray.get(
                runner.__ray_call__.remote(_hand_over), timeout=_SECONDS_TO_STOP
            )
        ray.get(runner.stop.remote(), timeout=_SECONDS_TO_STOP)
    return state, counter


def _hand_over(runner: Any) -> tuple[Any, str | None]:
    """Ray 2.50 tells runners' counts of steps apart by an id, and would add a new one's whole."""
    steps = runner.metrics.stats.get(NUM_ENV_STEPS_SAMPLED_LIFETIME)
    return runner.get_state(inference_only=True), getattr(steps, "id_", None)


def _take_over(runner: Any, state: Any, counter: str | None) -> None:
    runner.set_state(state)
    if counter:
        runner.metrics.stats[NUM_ENV_STEPS_SAMPLED_LIFETIME].id_ = counter
