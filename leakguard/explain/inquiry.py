"""The look as the guard sees it: stepped with the training loop until it has an answer."""

import time

from leakguard.explain import gpu
from leakguard.explain.cause import Explanation
from leakguard.explain.handle_study import HandleStudy
from leakguard.explain.handles import HANDLES
from leakguard.explain.look import Roots
from leakguard.explain.memory_study import MemoryStudy
from leakguard.explain.space import HOST
from leakguard.explain.tracer import Tracer
from leakguard.records.sample import Sample

_NO_ANSWER = Explanation((), 1.0, partial=True)
_SPACES = {"private_bytes": HOST, **gpu.SPACES}


class Inquiry:
    """One search for what makes `signal` grow in this process. It closes itself on answering.

    `signal` is `private_bytes`, a GPU signal, `descriptors`, `threads` or `shm_files`. `period` is
    the number of iterations between rises. `roots` gives the names that paths should start from.
    """

    def __init__(
        self,
        signal: str,
        bytes_per_iteration: float | None,
        roots: Roots,
        period: int = 1,
    ) -> None:
        self._tracer = Tracer()
        self._paused = 0.0
        self._answer: Explanation | None = None
        self._study: MemoryStudy | HandleStudy | None
        period = max(1, period)
        if signal in _SPACES:
            space = _SPACES[signal]
            self._study = MemoryStudy(space, bytes_per_iteration, roots, period, self._tracer)
        elif signal in HANDLES:
            self._study = HandleStudy(HANDLES[signal], roots, period, self._tracer)
        else:
            raise ValueError(f"cannot explain {signal!r}, only {', '.join((*_SPACES, *HANDLES))}")

    @property
    def seconds_spent(self) -> float:
        """The pauses, and an estimate of what tracing slowed the run by."""
        return self._paused + self._tracer.seconds_spent

    def step(self, sample: Sample) -> Explanation | None:
        """Call at each sampled step, always on one thread. None until there is an answer."""
        if self._study is not None and self._study.is_due(sample.iteration):
            self._advance(self._study, sample, is_last=False)
        return self._answer

    def finish(self, sample: Sample) -> Explanation:
        """The run ends now: the best answer from what there is."""
        if self._study is not None:
            self._advance(self._study, sample, is_last=True)
        return self._answer or _NO_ANSWER

    def close(self) -> None:
        """Stop tracing and drop all state. It is safe to call twice, and from any thread."""
        study, self._study = self._study, None
        if study is not None:
            study.close()

    def _advance(self, study: MemoryStudy | HandleStudy, sample: Sample, is_last: bool) -> None:
        start = time.perf_counter()
        try:
            self._answer = study.advance(sample.iteration, is_last)
        except BaseException:
            self.close()
            raise
        finally:
            self._paused += time.perf_counter() - start
        if self._answer is not None:
            self.close()
