"""A Tune sweep. The guard measures each result, and keeps the driver small as trials finish."""

import random

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from leakguard.tune import LeakStopper, TuneLeakGuard


def train(config):
    loss = 1.0
    for _ in range(10):
        loss *= 1 - config["lr"] * random.random()
        tune.report({"loss": loss})


results = tune.Tuner(
    train,
    param_space={"lr": tune.loguniform(1e-3, 0.5)},
    tune_config=tune.TuneConfig(
        metric="loss",
        mode="min",
        num_samples=8,
        scheduler=ASHAScheduler(grace_period=4),
        reuse_actors=True,
    ),
    run_config=tune.RunConfig(name="sweep", callbacks=[TuneLeakGuard()], stop=LeakStopper()),
).fit()

print(results.get_best_result().metrics["leakguard"])
