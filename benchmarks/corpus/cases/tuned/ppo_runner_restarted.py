"""PPO's runner dies partway, and RLlib starts another, which warms up afresh.

---
leaks: []
ray: true
"""

import time

import ray

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_rllib import small_ppo, train


def main(run: Run) -> None:
    config = (
        small_ppo()
        .env_runners(num_env_runners=1)
        .fault_tolerance(delay_between_env_runner_restarts_s=0)
    )
    for algorithm in train(run, config, 75):
        if algorithm.iteration == 30:
            runners = algorithm.env_runner_group
            (runner,) = runners._worker_manager.actors().values()
            ray.kill(runner, no_restart=False)
            # Without this wait, the iterations would run out while the new runner imports RLlib.
            runners.foreach_env_runner(lambda _: None, local_env_runner=False)
            while (
                not runners.probe_unhealthy_env_runners()
                and not runners.num_healthy_remote_workers()
            ):
                time.sleep(0.2)
