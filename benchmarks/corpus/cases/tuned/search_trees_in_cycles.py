"""Discarded search trees are cycles that hold 1 MiB each, and the collector was made rare.

---
leaks: [{kind: garbage}]
deadline: 30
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
    for _ in run.loop(120):
        root = Node(None)
        root.children += [Node(root) for _ in range(7)]
