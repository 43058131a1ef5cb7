"""HTML in which every plain string is text, whatever it holds."""

import html
from collections.abc import Iterable, Sequence

from leakguard.report.text import printable

MOST_CHARACTERS = 1000


class Html(str):
    """Markup that leakguard made."""


def join(children: Iterable[str]) -> Html:
    return Html("".join(child if isinstance(child, Html) else _text(child) for child in children))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """`class_` and `aria_label` stand for `class` and `aria-label`."""
    opening = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"'
        for key, value in attributes.items()
    )
    return Html(f"<{opening}>{join(children)}</{name}>")


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], numbers: range = range(0)) -> Html:
    """`numbers` are the columns to align on the right."""

    def row(cell: str, texts: Sequence[str]) -> Html:
        aligned = ({"class_": "number"} if at in numbers else {} for at in range(len(texts)))
        return tag("tr", *(tag(cell, x, **how) for x, how in zip(texts, aligned, strict=True)))

    body = tag("tbody", *(row("td", texts) for texts in rows))
    return tag("div", tag("table", tag("thead", row("th", heads)), body), class_="scroll")


def note(*children: str) -> Html:
    return tag("p", *children, class_="note")


def _text(text: str) -> str:
    text = printable(text[: MOST_CHARACTERS + 1])
    return html.escape(text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}…")
