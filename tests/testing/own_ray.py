"""Checks a leaky config where no Ray runs, and prints what it found and what it left."""

import json
import os
import threading

import psutil
import ray
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

from leakguard.rllib import RLlibLeakGuard
from leakguard.testing import LeakFound, check_leaks


class KeepsGraphs(RLlibCallback):
    """A leak that the no_grad fix would hide."""

    weight = torch.ones(1 << 17, requires_grad=True)
    total = 0

    def on_sample_end(self, **kwargs):
        self.total = self.total + self.weight.exp().exp().mean()


def running_children():
    """Ray's agents can take a moment longer to end than Ray does."""
    _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=20)
    return [child.cmdline()[:3] for child in alive if child.status() != psutil.STATUS_ZOMBIE]


def state():
    return {
        "config": repr(vars(config)),
        "ray": ray.is_initialized(),
        "threads": threading.active_count(),
        "torch": torch.get_num_threads(),
        "children": running_children(),
        "home": os.listdir(os.path.expanduser("~")),
        "ray's variables": {name: value for name, value in os.environ.items() if "RAY" in name},
        "registered": check_leaks("mine", seconds=500, max_steps=4500).subject,
    }


tune.register_env("mine", lambda config: CartPoleEnv())
config = (
    PPOConfig()
    .environment("mine")
    .rl_module(model_config={"fcnet_hiddens": [8]})
    .callbacks([KeepsGraphs, RLlibLeakGuard.with_settings(no_grad="always")])
)
before = state()
try:
    check_leaks(config, seconds=500)
except LeakFound as error:
    kinds = [finding.kind for finding in error.findings]
    print(json.dumps({"kinds": kinds, "text": str(error), "before": before, "after": state()}))

# The user's own Ray must still start.
ray.init(address="local", num_cpus=0, include_dashboard=False, object_store_memory=100 << 20)
ray.shutdown()
