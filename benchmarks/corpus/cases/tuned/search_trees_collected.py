"""Discarded search trees are cycles, and the loop collects them every ten iterations.

---
leaks: []
"""

import gc

from benchmarks.corpus.harness import KIB, Run, filled


class Node:
    def __init__(self, parent: "Node | None") -> None:
        self.parent = parent
        self.children: list[Node] = []
        self.state = filled(128 * KIB)


def main(run: Run) -> None:
    gc.set_threshold(1_000_000)
    for iteration in run.loop(200):
        root = Node(None)
        root.children += [Node(root) for _ in range(7)]
        if iteration % 10 == 0:
            gc.collect()
