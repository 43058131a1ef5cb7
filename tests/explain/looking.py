"""Running an inquiry beside a loop, as the guard does."""

import inspect
import os

from leakguard.explain import Inquiry
from leakguard.records.sample import Sample
from tests.support import MIB


def sample(iteration):
    return Sample("test", os.getpid(), iteration, float(iteration))


def explain(iterate, roots=None, rate=MIB, signal="private_bytes", period=1, warm_up=8, steps=5):
    """The explanation, which must come within `steps` calls of `Inquiry.step`."""
    for _ in range(warm_up):
        iterate()
    inquiry = Inquiry(signal, rate, lambda: roots or {}, period)
    try:
        for iteration in range(warm_up + 1, warm_up + 1 + steps):
            iterate()
            if (explanation := inquiry.step(sample(iteration))) is not None:
                return explanation
    finally:
        inquiry.close()
    raise AssertionError(f"no answer in {steps} steps")


def only_cause(*args, **kwargs):
    causes = explain(*args, **kwargs).causes
    assert len(causes) == 1, causes
    return causes[0]


def block(size=MIB):
    """Fresh bytes whose pages are all written."""
    return b"x" * size


def source_of(text):
    """`file.py:line` of the one line in the calling file that consists of `text`."""
    filename = inspect.currentframe().f_back.f_code.co_filename
    with open(filename) as file:
        (number,) = (number for number, line in enumerate(file, 1) if line.strip() == text)
    return f"{os.path.basename(filename)}:{number}"
