"""PPO on RLlib's old API stack, without Tune, beside a callback of your own."""

from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

from leakguard.rllib import RLlibLeakGuard


class MyCallbacks(RLlibCallback):
    def on_train_result(self, *, result, **kwargs):
        result["mine"] = 1


algorithm = (
    PPOConfig()
    .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    .environment("CartPole-v1")
    .env_runners(num_env_runners=1)
    .training(train_batch_size=512, num_epochs=2)
    .callbacks(make_multi_callbacks([RLlibLeakGuard, MyCallbacks]))  # This stack takes no list.
    .build_algo()
)
for _ in range(3):
    result = algorithm.train()
    print(result["mine"], result["leakguard"])
algorithm.stop()
