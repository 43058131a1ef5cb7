"""Trainables whose results depend only on their config."""

import math
import random

from ray import tune

METRICS = 20


def metrics(seed, iteration):
    draw = random.Random(f"{seed} {iteration}").random
    return {f"m{i}": draw() for i in range(METRICS)} | {"nested": {"score": seed * iteration}}


def function(config):
    for iteration in range(1, config.get("iterations", 3) + 1):
        tune.report(metrics(config["seed"], iteration) | {"odd": math.nan})


class Steps(tune.Trainable):
    def setup(self, config):
        self.total = 0.0

    def step(self):
        self.total += self.config["seed"]
        if self.config["seed"] == self.config.get("fails") and self.iteration == 2:
            raise ValueError("this trial fails")
        return metrics(self.config["seed"], self.iteration + 1) | {"total": self.total}

    def save_checkpoint(self, checkpoint_dir):
        return {"total": self.total}

    def load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]

    def reset_config(self, new_config):
        self.total = 0.0
        return True


class Growing(Steps):
    """With `grows`, a list in its result gets longer, or it reports under ever-new keys."""

    def step(self):
        grows, count = self.config["grows"], self.iteration + 1
        if grows == "list":
            return {"loss": 1.0, "stats": {"returns": [0.5] * (200 * count), "fixed": [1.0] * 9000}}
        if grows == "keys":
            return {"agents": {f"agent_{i}": 1.0 for i in range(4 * count)}}
        if grows == "other keys":
            return {f"agent_{count}_{i}": 1.0 for i in range(4)}
        return {"loss": 1.0}


class Wide(Steps):
    def step(self):
        draw = random.Random(self.trial_id + str(self.iteration)).random
        return {f"metric_{i}": draw() for i in range(151)}
