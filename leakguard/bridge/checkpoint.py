"""Has a trainable that nears its limit saved."""

import os
import tempfile
from typing import Any

from ray import cloudpickle

_SHOULD_CHECKPOINT = "should_checkpoint"


def request_checkpoint(trainable: Any, result: dict[str, Any]) -> str | None:
    """Through Tune. A checkpoint that fails there would end the trial, so one is tried first."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with open(os.devnull, "wb") as nowhere:
                cloudpickle.dump(saved := trainable.save_checkpoint(folder), nowhere)
        except Exception:
            return None
    if isinstance(saved, str) and saved != folder:
        return None  # Tune refuses a path to anything else.
    result[_SHOULD_CHECKPOINT] = True
    return "Tune is saving a checkpoint of this iteration."
