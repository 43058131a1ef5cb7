"""PPO under Tune with both callbacks. The numbers go to wandb and to Tune's TensorBoard files.

Set WANDB_MODE=offline to try it without an account.
"""

from ray import tune
from ray.air.integrations.wandb import WandbLoggerCallback
from ray.rllib.algorithms.ppo import PPOConfig

from leakguard.rllib import RLlibLeakGuard
from leakguard.tune import TuneLeakGuard

config = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0)
    .training(train_batch_size_per_learner=512, num_epochs=2)
    .callbacks(RLlibLeakGuard)
)
tune.run(
    "PPO",
    name="ppo",
    config=config,
    stop={"training_iteration": 3},
    callbacks=[WandbLoggerCallback(project="leakguard"), TuneLeakGuard()],  # In either order.
)
