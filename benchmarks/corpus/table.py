"""The scores of one split as Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.corpus.baselines import BASELINES
from benchmarks.corpus.case import Case
from benchmarks.corpus.outcome import Outcome
from benchmarks.corpus.scoring import FOUND, MEASURES, QUIET, Score, score, score_baseline


@dataclass(frozen=True)
class Result:
    case: Case
    seed: int
    outcome: Outcome

    @property
    def label(self) -> str:
        return f"`{self.case.name}`, seed {self.seed}"


def figures(scores: Sequence[Score]) -> dict[str, str]:
    """One detector's column."""
    passes = {m: [c.passed for s in scores for c in s.checks if c.measure == m] for m in MEASURES}
    found, false = sum(passes[FOUND]), passes[QUIET].count(False)
    alarms, hours = sum(s.false_alarms for s in scores), sum(s.healthy_hours for s in scores)
    rate = f"{alarms / hours:.1f} ({alarms} in {hours:.2f} h)" if hours else "-"
    return {
        "Precision": _share(found, found + false),
        **{measure: _share(sum(passed), len(passed)) for measure, passed in passes.items()},
        "False alarms per healthy process-hour": rate,
    }


def render(title: str, results: Sequence[Result], list_misses: bool = True) -> str:
    failed = [result for result in results if result.outcome.error]
    ran = [result for result in results if not result.outcome.error]
    scores = [score(result.case, result.outcome) for result in ran]
    columns = {"leakguard": figures(scores)} | {
        name: figures([score_baseline(result.case, result.outcome, baseline) for result in ran])
        for name, baseline in BASELINES.items()
    }
    cases = {result.case for result in results}
    lines = [
        f"## {title}",
        "",
        f"{len(cases)} cases ({sum(not case.truth.leaks for case in cases)} healthy, "
        f"{sum(case.truth.ray for case in cases)} on Ray); {len(ran)} runs scored, "
        f"{len(failed)} failed to run.",
        "",
        f"| | {' | '.join(columns)} |",
        "| --- " * (len(columns) + 1) + "|",
        *(
            f"| {row} | {' | '.join(column[row] for column in columns.values())} |"
            for row in columns["leakguard"]
        ),
    ]
    misses = [f"- {result.label}: failed to run: {result.outcome.error}" for result in failed]
    for result, scored in zip(ran, scores, strict=True) if list_misses else ():
        missed = [check for check in scored.checks if not check.passed]
        # Everything else about a leak follows from not finding it.
        missed = [check for check in missed if check.measure == FOUND] or missed
        misses += [f"- {result.label}: {check.measure}: {check.detail}" for check in missed]
    return "\n".join([*lines, "", "Misses:", "", *misses] if misses else lines)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.0%} ({part}/{whole})" if whole else "-"
