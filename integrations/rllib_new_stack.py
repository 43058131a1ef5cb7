"""PPO on RLlib's new API stack, without Tune, beside a callback of your own."""

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

from leakguard.rllib import RLlibLeakGuard


class MyCallbacks(RLlibCallback):
    def on_train_result(self, *, result, **kwargs):
        result["mine"] = 1


algorithm = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=1)
    .training(train_batch_size_per_learner=512, num_epochs=2)
    .callbacks([RLlibLeakGuard, MyCallbacks])
    .build_algo()
)
for _ in range(3):
    result = algorithm.train()
    print(result["mine"], result["leakguard"])
algorithm.stop()
