"""A Keras target network is built and traced anew at each update.

---
leaks: [{kind: tensorflow}]
"""

import tensorflow as tf

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    tf.keras.utils.set_random_seed(run.seed)
    layers = tf.keras.layers
    online = tf.keras.Sequential([layers.Input((8,)), layers.Dense(256), layers.Dense(2)])
    for _ in run.loop(100):
        target = tf.keras.models.clone_model(online)
        target.set_weights(online.get_weights())
        target.predict(run.rng.random((4, 8)), verbose=0)
