"""The pause and the added memory of one look, with RLlib imported and on a heap ten times larger.

Run it from the repository's root: python benchmarks/look_cost.py
"""

import gc
import importlib
import os
import time
from pathlib import Path

from leakguard.explain import Inquiry
from leakguard.probes.process import read_memory
from leakguard.records.sample import Sample

MIB = 2**20


class Agent:
    def __init__(self) -> None:
        self.history: list[bytes] = []
        self.ballast: list[object] = []


def peak_rss() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def tree(depth: int) -> list[object]:
    """Lists of ten lists: too short to be sampled, which is the worst case for a look."""
    return [tree(depth - 1) for _ in range(10)] if depth else []


def measure(title: str, agent: Agent) -> None:
    gc.collect()
    tracked, private = len(gc.get_objects()), read_memory().private_bytes or 0
    inquiry = Inquiry("private_bytes", MIB, lambda: {"agent": agent})
    wall, cpu, added = [], [], []
    explanation, iteration = None, 0
    while explanation is None:
        iteration += 1
        agent.history.append(b"x" * MIB)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        rss, started, used = peak_rss(), time.perf_counter(), time.thread_time()
        explanation = inquiry.step(Sample("benchmark", os.getpid(), iteration, 0.0))
        wall.append(time.perf_counter() - started)
        cpu.append(time.thread_time() - used)
        added.append(peak_rss() - rss)
    print(
        f"{title}: {tracked:,} tracked objects, {private / MIB:.0f} MiB private\n"
        f"  longest pause {max(wall):.2f} s ({max(cpu):.2f} s of CPU), "
        f"{inquiry.seconds_spent:.1f} s in all\n"
        f"  most memory added {max(added) / MIB:.0f} MiB ({max(added) / private:.1%})\n"
        f"  {[cause.holder for cause in explanation.causes]} after {iteration} steps, "
        f"partial={explanation.partial}"
    )


def main() -> None:
    importlib.import_module("ray.rllib.algorithms.ppo")
    agent = Agent()
    measure("RLlib imported", agent)
    trees = 9 * len(gc.get_objects()) // 111_111
    gc.disable()  # It would walk the growing heap again and again.
    agent.ballast = [tree(5) for _ in range(trees)]
    gc.enable()
    measure("ten times the objects", agent)


if __name__ == "__main__":
    main()
