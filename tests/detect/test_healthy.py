import itertools
import math
import random

import pytest

from tests.detect.shapes import PROCESSES, changes, flat, noise, play, plus, recorded, trace
from tests.support import KIB, MIB


@pytest.mark.parametrize(("name", "process"), PROCESSES)
def test_no_prefix_of_a_healthy_trace_grows(name, process):
    samples = trace(name, process)
    assert len(samples) == 200
    assert changes(play(samples)) == []


@pytest.mark.parametrize("name", ["image-ppo", "large-image-ppo", "torch-loop"])
def test_recorded_runs_with_images_do_not_grow(name):
    assert changes(play(recorded(name))) == []


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(lambda i: 300 * MIB * (1 - math.exp(-i / 30)), id="warm-up"),
        pytest.param(lambda i: 60 * MIB * math.log(i), id="logarithmic creep"),
        pytest.param(lambda i: 20 * MIB * math.sqrt(i), id="square-root creep"),
        pytest.param(lambda i: 400 * MIB * (i > 50), id="one jump"),
        pytest.param(lambda i: 80 * MIB * sum(i > at for at in (8, 14, 20)), id="three jumps"),
        pytest.param(lambda i: 90 * MIB * (i % 10 == 0), id="spikes"),
        pytest.param(lambda i: 5 * MIB * (i % 7), id="short sawtooth"),
        pytest.param(lambda i: 5 * MIB * (i % 21), id="longest silent sawtooth"),
        pytest.param(lambda i: 9 * MIB * (i % 18 // 3), id="sawtooth of stairs"),
        pytest.param(lambda i: 100 * KIB * (i % 75), id="slow sawtooth"),
        pytest.param(lambda i: 80 * MIB * math.sin(i / 5), id="wave"),
        pytest.param(lambda i: 80 * MIB * (1 - 0.6 ** (i // 10)), id="shrinking steps"),
    ],
)
def test_healthy_shapes(shape):
    assert changes(play(plus(flat(700), shape))) == []


def test_hours_of_creep_at_the_worst_healthy_rate():
    samples = plus(flat(15_000), lambda i: 19 * KIB * i, ["private_bytes"])
    assert changes(play(plus(samples, lambda i: KIB * i, ["malloc_bytes"]))) == []


@pytest.mark.parametrize("seed", range(5))
def test_noise_a_random_walk_and_a_slowing_ratchet(seed):
    generator = random.Random(seed)
    walk = list(itertools.accumulate(generator.gauss(0, 3 * MIB) for _ in range(801)))
    jumps = (generator.expovariate(1 / 8) * (generator.random() < 10 / i) for i in range(10, 811))
    ratchet = list(itertools.accumulate(MIB * jump for jump in jumps))
    for shape in (noise(80 * MIB, seed), walk.__getitem__, ratchet.__getitem__):
        assert changes(play(plus(flat(800), shape))) == []


@pytest.mark.parametrize("period", [30, 100, 400])
def test_only_the_first_edge_of_a_long_sawtooth_passes_for_a_leak(period):
    assert changes(play(plus(flat(2000), lambda i: MIB * (i % period)))) == [22, period]


def test_only_the_first_flight_of_stairs_passes_for_a_leak():
    assert changes(play(plus(flat(900), lambda i: 5 * MIB * (i % 60 // 5)))) == [20, 62]


def test_a_thread_pool_that_starts_slowly():
    assert changes(play(plus(flat(300), lambda i: min(i, 32), ["threads"]))) == []
