"""A `tf.function` takes a decaying Python float, and so is traced on every call.

---
leaks: [{kind: tensorflow, holders: ["explore*"], marker: leak}]
"""

import tensorflow as tf

from benchmarks.corpus.harness import Run


@tf.function  # <- leak
def explore(observations: tf.Tensor, epsilon: float) -> tf.Tensor:  # <- leak
    for _ in range(12):
        observations = tf.tanh(observations * (1 - epsilon) + epsilon)
    return tf.argmax(observations, axis=1)


def main(run: Run) -> None:
    tf.random.set_seed(run.seed)
    for iteration in run.loop(150):
        explore(tf.random.uniform((32, 8)), 0.99**iteration)  # <- leak
