"""Fast envs, healthy and leaky, in a module that is light enough for a fresh process."""

import ctypes
import os
import time
from collections import deque

import gymnasium
import numpy as np


class Healthy(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=1000):
        self.length, self.age, self.steps = length, 0, 0
        self.history = []
        self.closed = False

    def reset(self, *, seed=None, options=None):
        self.age = 0
        self.on_reset()
        return 0, {}

    def step(self, action):
        self.age += 1
        self.steps += 1
        self.on_step()
        return 0, 0.0, self.age >= self.length, False, {}

    def close(self):
        self.closed = True

    def on_reset(self):
        pass

    def on_step(self):
        pass


class SmallLeak(Healthy):
    def on_step(self):
        self.history.append(np.ones(20))


class LargeLeak(Healthy):
    def on_step(self):
        self.history.append(np.ones(1 << 17))


class LateLeak(Healthy):
    def on_step(self):
        if self.steps > 20_000:
            self.history.append(np.ones(2000))


class ResetLeak(Healthy):
    def on_reset(self):
        self.history.append(np.ones(2000))


class NativeLeak(Healthy):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    def on_reset(self):
        ctypes.memset(self.libc.malloc(50_000), 1, 50_000)


class FileLeak(Healthy):
    def on_step(self):
        self.history.append(open(os.devnull))  # noqa: SIM115

    def close(self):
        for file in self.history:
            file.close()


class ClearsInReset(LargeLeak):
    def __init__(self):
        super().__init__(length=50)

    def on_reset(self):
        self.history.clear()


class WarmsUp(Healthy):
    def on_step(self):
        if self.steps < 1000:
            self.history.append(np.ones(8000))


class Bounded(LargeLeak):
    def __init__(self):
        super().__init__()
        self.history = deque(maxlen=300)


class Slow(Healthy):
    def on_step(self):
        time.sleep(0.02)
