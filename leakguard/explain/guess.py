"""The best answer from one look, for a run that ends before there can be a second."""

from dataclasses import replace

from leakguard.explain import answer, growth, remainder
from leakguard.explain.cause import Cause, Explanation
from leakguard.explain.holder import holder_at
from leakguard.explain.look import Look
from leakguard.explain.table import Table

_MAX_CANDIDATES = 12


def from_one_look(look: Look, rate: float, iteration: int, period: int) -> Explanation:
    """Blame what is about as large as the growth so far, and looks as if it was added to."""
    grown = max(1.0, rate * max(1, iteration))
    changes = growth.changes(Table({}), look.table)
    causes: list[Cause] = []
    for path in sorted(changes, key=lambda path: -changes[path].size)[:_MAX_CANDIDATES]:
        change, entry = changes[path], look.table.entries[path]
        if change.size < 0.2 * grown or (entry.limit and (entry.count or 0) >= entry.limit):
            continue
        if change.untouched > change.size / 10 and change.count <= 1:
            change = replace(change, untouched=-change.size)
        holder = holder_at(look, path, change)
        was_added_to = change.count >= iteration / period / 4 and (
            holder.likely_lines or holder.definition
        )
        if holder.size_when_full or holder.kind != "python-object" or was_added_to:
            share = min(change.size / grown, 1 - sum(cause.share or 0 for cause in causes))
            if share > 0:
                cause = replace(
                    answer.cause_of(holder), share=share, bytes_per_iteration=share * rate
                )
                causes.append(
                    answer.placed(cause, next(iter(holder.likely_lines), holder.definition))
                )
    if not causes and look.garbage is not None and look.garbage.size >= 0.2 * grown:
        share = min(1.0, look.garbage.size / grown)
        garbage = remainder.garbage_cause(look.garbage)
        causes.append(replace(garbage, share=share, bytes_per_iteration=share * rate))
    unexplained = max(0.0, 1 - sum(cause.share or 0 for cause in causes))
    unknown = replace(remainder.cause_of("unknown", None), share=1.0, bytes_per_iteration=rate)
    return Explanation(tuple(causes) or (unknown,), unexplained, partial=True)
