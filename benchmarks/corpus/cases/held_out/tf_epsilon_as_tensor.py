"""A `tf.function` takes its decaying epsilon as a tensor, and is traced once for each of 3 shapes.

---
leaks: []
"""

import tensorflow as tf

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    tf.keras.utils.set_random_seed(run.seed)
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Input((8,)), layers.Dense(256), layers.Dense(2)])

    @tf.function
    def explore(observations: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return tf.argmax(model(observations) * (1 - epsilon), axis=1)

    for iteration in run.loop(250):
        rows = int(run.rng.choice([1, 32, 64], p=[0.9, 0.07, 0.03]))
        explore(tf.random.uniform((rows, 8)), tf.constant(0.99**iteration))
