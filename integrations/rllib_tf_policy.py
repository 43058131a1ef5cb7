"""PPO with a TensorFlow policy, which only RLlib's old API stack has.

Pass `tf` for graph mode. Eager mode, the default, needs tf-keras.
"""

import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # RLlib's eager policies do not run on Keras 3.

from ray.rllib.algorithms.ppo import PPOConfig

from leakguard.rllib import RLlibLeakGuard

algorithm = (
    PPOConfig()
    .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    .framework(sys.argv[1] if len(sys.argv) > 1 else "tf2")
    .environment("CartPole-v1")
    .env_runners(num_env_runners=1)
    .training(train_batch_size=256, num_epochs=1)
    .callbacks(RLlibLeakGuard)
    .build_algo()
)
for _ in range(3):
    print(algorithm.train()["leakguard"])
algorithm.stop()
