"""An explanation, and how it reads in a terminal, in Jupyter and as JSON."""

import math
import textwrap
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

import pandas as pd

from costmodel.explanation.advice.advising import Advice
from costmodel.explanation.breakdown import Breakdown
from costmodel.explanation.formatting import format_amount, speed_factor
from costmodel.explanation.gap import Gap
from costmodel.explanation.roofline import Roofline

_WIDTH = 100


def advice_lines(advice: list[Advice], what: str = "it") -> list[str]:
    lines = [f"To make {what} faster (each alone; predicted, and neither run nor checked):"]
    for number, each in enumerate(advice, 1):
        lines += textwrap.wrap(str(each), _WIDTH, initial_indent=f"  {number}. ", subsequent_indent=" " * 5)
    return lines


@dataclass(frozen=True)
class Candidate:
    label: str  # Such as "the best candidate".
    place: str  # Its file and line, if it comes from a log.
    seconds: float  # NaN if it failed or was not measured.
    score: float
    nest: str  # The loops, with each store's cost.
    roofline: Roofline | None
    estimate: Breakdown
    variant: str = ""  # If it is a schedule of a variant of the kernel, that variant's name.

    @property
    def headline(self) -> str:
        time = (
            format_amount(self.seconds, "seconds")
            if self.seconds > 0
            else "failed"
            if self.place
            else "not measured"
        )
        place = f" ({self.place})" if self.place else ""
        variant = f", as the variant {self.variant}" if self.variant else ""
        return f"{self.label[0].upper()}{self.label[1:]}: {time}{variant}, score {self.score:.2f}{place}"


@dataclass(frozen=True, repr=False)
class Explanation:
    """Why the first of `candidates` scores as it does, beside `baseline`.

    `contributions` has a row for each input of the model, and one called `bias`. Its `contribution` column
    sums to the candidate's score. `baseline_contribution` sums to `baseline_score`, and
    `effect` is the difference. The rows come largest effect first.
    """

    title: str
    candidates: list[Candidate]
    baseline: str
    baseline_score: float
    contributions: pd.DataFrame
    findings: list[str]
    top: int = 8
    advice: list[Advice] = field(default_factory=list)  # For the first candidate, the largest gain first.
    gap: Gap | None = None  # To the second candidate, or else to `baseline`, if both were measured.

    @property
    def score(self) -> float:
        return self.candidates[0].score

    def drivers(self) -> pd.DataFrame:
        """The `top` features that moved the score most, and a last row for the rest.

        The model takes several inputs from one feature, and here their effects are added.
        """
        effects = self.contributions.groupby("column", sort=False)["effect"].sum()
        effects = effects[effects.abs().sort_values(ascending=False, kind="stable").index]
        shown = effects[effects != 0].head(self.top)
        leading = self.contributions.drop_duplicates("column").set_index("column").loc[shown.index]
        rows = [
            (
                name,
                effect,
                format_amount(row.value, row.unit),
                format_amount(row.baseline_value, row.unit),
                row.meaning,
            )
            for (name, effect), row in zip(shown.items(), leading.itertuples(), strict=True)
        ]
        rows.append(("all others", effects.sum() - shown.sum(), "", "", ""))
        return pd.DataFrame(rows, columns=["feature", "effect", "value", "baseline", "meaning"])

    @property
    def _verdict(self) -> str:
        return (
            f"The model expects it to be {speed_factor(self.score - self.baseline_score)} than "
            f"{self.baseline} (score {self.score:.2f} against {self.baseline_score:.2f}):"
        )

    def __str__(self) -> str:
        lines = [self.title]
        for candidate in self.candidates:
            lines += ["", candidate.headline, textwrap.indent(candidate.nest, "  ")]
            lines += textwrap.wrap(str(candidate.roofline or ""), _WIDTH)
            lines.append(str(candidate.estimate))
        lines += [""] if self.findings else []
        for sentence in self.findings:
            lines += textwrap.wrap(sentence, _WIDTH, initial_indent="- ", subsequent_indent="  ")
        lines += ["", *advice_lines(self.advice)] if self.advice else []
        lines += ["", self._verdict]
        for row in self.drivers().itertuples():
            values = f": {row.value}" if row.value else ""
            values += f", against {row.baseline}" if row.baseline not in ("", "none") else ""
            lines.append(f"  {row.effect:+.2f}  {speed_factor(row.effect)}  {row.feature}{values}")
            lines += textwrap.wrap(row.meaning, _WIDTH, initial_indent=" " * 9, subsequent_indent=" " * 9)
        lines += ["", *textwrap.wrap(str(self.gap), _WIDTH)] if self.gap else []
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = [f"<h4>{escape(self.title)}</h4>"]
        for candidate in self.candidates:
            parts.append(f"<p><b>{escape(candidate.headline)}</b></p><pre>{escape(candidate.nest)}</pre>")
            parts.append(f"<p>{escape(str(candidate.roofline or ''))}</p>")
            parts.append(f"<pre>{escape(str(candidate.estimate))}</pre>")
        parts.append("<ul>" + "".join(f"<li>{escape(sentence)}</li>" for sentence in self.findings) + "</ul>")
        if self.advice:
            parts.append("<pre>" + escape("\n".join(advice_lines(self.advice))) + "</pre>")
        table = self.drivers()
        with pd.option_context("display.max_colwidth", None):
            table = table.assign(effect=table["effect"].map(speed_factor)).to_html(index=False)
        parts += [f"<p>{escape(self._verdict)}</p>", table]
        if self.gap:
            parts.append(f"<p>{escape(str(self.gap))}</p>")
        return "".join(parts)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        candidates = [asdict(candidate) for candidate in self.candidates]
        for plain, candidate in zip(candidates, self.candidates, strict=True):
            if roofline := candidate.roofline:
                plain["roofline"] |= {"roof_gflops": roofline.roof_gflops, "bound": roofline.bound}
        rows = self.contributions
        used = rows[(rows["contribution"] != 0) | (rows["effect"] != 0)].rename_axis("input").reset_index()
        return {
            "title": self.title,
            "score": self.score,
            "candidates": candidates,
            "baseline": self.baseline,
            "baseline_score": self.baseline_score,
            "gap": self.gap and asdict(self.gap) | {"unexplained": self.gap.unexplained},
            "findings": self.findings,
            "advice": [each.to_dict() for each in self.advice],
            "drivers": self.drivers().to_dict("records"),
            "contributions": used.replace(math.nan, None).to_dict("records"),
        }
