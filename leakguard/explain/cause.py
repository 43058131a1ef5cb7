"""The answer of an inquiry."""

from dataclasses import dataclass

from leakguard.records.finding import Kind


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One thing that grows. It holds names, sizes and source lines, never the user's data."""

    kind: Kind
    bytes_per_iteration: float | None = None
    """This holder's own growth; None for descriptors and threads."""
    share: float | None = None
    """Of the process's growth, from 0 to 1."""
    holder: str | None = None
    """As a person would type it, and the same in every process: `env.unwrapped.history`."""
    description: str | None = None
    source: str | None = None
    """The user's line, as `my_env.py:58`."""
    source_text: str | None = None
    owner: str | None = None
    """`user`, or the name of a library."""
    advice: str
    bytes_when_full: int | None = None
    """Set if and only if a ceiling is visible."""
    bytes_now: int | None = None


@dataclass(frozen=True)
class Explanation:
    """No causes and no `unexplained_share` mean that the process did not grow during the look."""

    causes: tuple[Cause, ...]
    """Largest share first."""
    unexplained_share: float | None
    partial: bool
    """The look was cut short, by its time or memory box or by the end of the run."""
