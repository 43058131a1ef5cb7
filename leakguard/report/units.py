"""Sizes and times as a person would say them."""

_TIMES = (("days", 86400, 2), ("h", 3600, 1.5), ("min", 60, 1.5), ("s", 1, 0))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 9.95 else f"{value:.2g}"


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if abs(count) < 999.5:
            return f"{number(count)} {unit}"
        count /= 1024
    return f"{number(count)} TiB"


def duration(seconds: float, bounds: tuple[float, float] | None) -> str:
    unit, scale, _ = next(each for each in _TIMES if seconds >= each[1] * each[2])
    text = f"{number(seconds / scale)} {unit}"
    if bounds is None:
        return text
    return f"{text} ({number(bounds[0] / scale)} to {number(bounds[1] / scale)})"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
