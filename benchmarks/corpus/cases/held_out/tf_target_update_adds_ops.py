"""Each target update adds assign ops, with the weights as constants, to a session's graph.

---
leaks: [{kind: tensorflow, marker: leak}]
"""

import tensorflow as tf

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        target = tf.Variable(tf.zeros((128, 256), tf.float64))
        session.run(target.initializer)
        for _ in run.loop(120):
            session.run(target.assign(run.rng.random((128, 256))))  # <- leak
