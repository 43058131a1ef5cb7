"""A series of any length in bounded space: its recent past finely, its distant past coarsely."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

BLOCKS = 20
LEVELS = 17
CALM_BLOCKS = BLOCKS // 2
"""How many blocks tell whether growth has stopped."""


class Window(NamedTuple):
    """The means of consecutive blocks of samples, oldest first."""

    iterations: Sequence[float]
    seconds: Sequence[float]
    values: Sequence[float]

    @property
    def pace(self) -> float:
        """Seconds per iteration."""
        return (self.seconds[-1] - self.seconds[0]) / (self.iterations[-1] - self.iterations[0])

    def part(self, start: int, stop: int | None = None) -> "Window":
        return Window(
            self.iterations[start:stop], self.seconds[start:stop], self.values[start:stop]
        )


class History:
    """Level k holds the last `BLOCKS` means of 2**k samples each. Iterations must increase."""

    __slots__ = ("_levels", "samples")

    def __init__(self) -> None:
        self._levels: list[array[float]] = []
        self.samples = 0

    @property
    def levels(self) -> int:
        return len(self._levels)

    def add(self, iteration: float, seconds: float, value: float) -> int:
        """Returns how many levels, from the finest on, gained a block."""
        self.samples += 1
        for level in range(LEVELS):
            if level == len(self._levels):
                self._levels.append(array("d"))
            blocks = self._levels[level]
            if len(blocks) == 3 * BLOCKS:
                del blocks[:3]
            blocks.extend((iteration, seconds, value))
            if self.samples >> level & 1:
                break
            iteration = (iteration + blocks[-6]) / 2
            seconds = (seconds + blocks[-5]) / 2
            value = (value + blocks[-4]) / 2
        return level + 1

    def change(self, level: int) -> float:
        """From the level's oldest block to its newest."""
        blocks = self._levels[level]
        return blocks[-1] - blocks[2]

    def window(self, level: int) -> Window:
        blocks = self._levels[level].tolist()
        return Window(blocks[::3], blocks[1::3], blocks[2::3])
