"""Each participant's network and linear decoder: their verdicts, ladders and other controls."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from study import text
from study.decoders.results import PLAIN, Scores
from study.evidence import describe
from study.evidence.ladder import RUNGS, rungs_shown
from study.report import compare, tables
from study.report.compare import Fits
from study.report.markup import joined

WORD_PARTICIPANT = "word information"  # the simulated one that the impostors stand beside
OLDER_RULE = (
    "These results were stored without a ladder. Their verdicts are from the older rule, the "
    "length-matched gain, which drift or neighbouring words can pass. Fit again for a ladder."
)
OLDER_GAIN = "selection_free_length_matched"  # on which those verdicts rest
CONTROLS = {
    "within_run": "within-run",
    "selection_free": "selection-free",
    "length_matched": "length-matched",
    OLDER_GAIN: "selection-free, length-matched",
    "position_corrected": "position-corrected",
    "context_tracking": "context-tracking",
    "within_run_top10": "top-10, %",
    "within_run_chance": "by chance",
    "frequency_only": "with no EEG",
}


class Entry(NamedTuple):
    """One decoder on one participant, over fits that differ only in other settings."""

    participant: str  # empty unless there are impostors
    fits: Fits
    is_linear: bool = False

    @property
    def decoder(self) -> str:
        first = self.fits[0]
        if self.is_linear:
            return f"L{first.config.layer}, linear"
        return str(compare.level_of(first, "cell"))

    @property
    def scores(self) -> list[Scores]:
        return [fit.linear if self.is_linear else fit.scores for fit in self.fits]

    @property
    def has_ladder(self) -> bool:
        return all(fit.has_ladder for fit in self.fits)

    @property
    def verdicts(self) -> list[str]:
        """The older rule stored none for a linear decoder."""
        found = [fit.linear_verdict if self.is_linear else fit.verdict for fit in self.fits]
        return [verdict for verdict in found if verdict]

    @property
    def verdict(self) -> str:
        """The commonest verdict, with its count if there are several fits."""
        verdict, count = Counter(self.verdicts).most_common(1)[0]
        if len(self.fits) > 1:
            verdict += f" in {count} of {len(self.fits)}"
        return verdict if self.has_ladder else f"{verdict} (older rule)"

    def value(self, key: str, digits: int = 1) -> str:
        """One fit's score with its 95% interval, or the mean ± SD of several."""
        if key not in self.scores[0] or not compare.is_probed(self.fits, key):
            return ""
        if len(self.fits) == 1:
            return text.interval(self.scores[0], key, digits)
        return tables.mean_and_sd([scores[key] for scores in self.scores], digits)

    def shows(self, rung: str) -> bool:
        """Whether most of the fits show a rung."""
        shown = [rung in RUNGS[: rungs_shown(scores)] for scores in self.scores]
        return sum(shown) > len(shown) / 2


# Who is judged


def impostors(study: Fits) -> list[Entry]:
    """Their networks, with the largest gain first. A title is as in "no signal: L0, no TF"."""
    fits = [fit for fit in study if fit.experiment == "impostor"]
    fits.sort(key=lambda fit: -fit.scores["within_run"])
    return [Entry(fit.title.partition(":")[0], [fit]) for fit in fits]


def networks(study: Fits) -> list[Entry]:
    """The study's own participant, in each cell. The plain cell is the first, if it was run."""
    participant = WORD_PARTICIPANT if impostors(study) else ""
    cells = compare.by_level(compare.main_fits(study), "cell")
    return [Entry(participant, cells[cell]) for cell in sorted(cells, key=lambda c: c != PLAIN)]


def with_linear(cells: list[Entry]) -> list[Entry]:
    """A layer's two cells have the same linear decoder, so the first one gives it."""
    linear: dict[int, Entry] = {}
    for entry in cells:
        linear.setdefault(entry.fits[0].config.layer, entry._replace(is_linear=True))
    return [*cells, *linear.values()]


def entries(study: Fits) -> list[Entry]:
    found = with_linear(networks(study))
    for impostor in impostors(study):
        found += with_linear([impostor])
    return found


# Tables


def _named(found: list[Entry], header: list[str], rows: list[list[str]]) -> list[list[str]]:
    """The header and a row for each entry, after columns that say whose it is."""
    named = [["participant", "decoder", *header]]
    for entry, row in zip(found, rows, strict=True):
        named.append([text.printable(entry.participant), entry.decoder, *row])
    return named if any(entry.participant for entry in found) else [row[1:] for row in named]


def _rung(entry: Entry, key: str, brief: bool) -> str:
    if not entry.has_ladder:
        return ""
    value = entry.value(key, digits=3)
    if brief:
        value = value.partition(" [")[0]
    return f"{value} *" if entry.shows(key) else value


def _own_eeg_note(found: list[Entry]) -> str:
    """Where a transformer's verdict is weaker than its stars, this is why."""
    for entry in found:
        for scores in entry.scores:
            own = describe.own_eeg(scores)
            if own and max(1, rungs_shown(own)) < min(rungs_shown(scores), len(RUNGS) - 1):
                return "A transformer's verdict also needs each rung from the trial's own EEG."
    return ""


def ladders(study: Fits, brief: bool = False) -> str:
    """Each decoder's verdict and ladder. A `brief` table has no intervals, and fits a terminal."""
    found = [entry for entry in entries(study) if entry.verdicts]
    header = ["verdict"]
    rows = [[entry.verdict] for entry in found]
    notes = []
    if any(entry.has_ladder for entry in found):
        first, *beyond = describe.RUNG_NAMES.values()
        if brief:
            beyond[1:] = [name.removeprefix("beyond ") for name in beyond[1:]]
        header += ["d′" if brief else f"d′ {first}", *beyond]
        for entry, row in zip(found, rows, strict=True):
            row += [_rung(entry, key, brief) for key in RUNGS]
        notes += ["A star marks a rung that is shown.", _own_eeg_note(found)]
    if any(len(entry.fits) > 1 for entry in found):
        notes.append("Several fits give a mean ± SD, and their commonest outcome.")
    if not all(entry.has_ladder for entry in found):
        notes.append(OLDER_RULE)
    header, *rows = _named(found, header, rows)
    return tables.section("Verdicts and ladders", study, header, rows, joined(*notes))


def controls(study: Fits) -> str:
    """Gains in the paper's units. With no ladder they are all the evidence, so none is left out."""
    found = entries(study)
    keys = list(CONTROLS)
    if all(entry.has_ladder for entry in found):
        found = [entry._replace(participant="") for entry in with_linear(networks(study))]
        keys.remove(OLDER_GAIN)
    keys = [key for key in keys if any(entry.value(key) for entry in found)]
    rows = [[entry.value(key) for key in keys] for entry in found]
    header, *rows = _named(found, [CONTROLS[key] for key in keys], rows)
    note = (
        "Selection-free gains choose the epoch on other runs than they score. Length-matched gains "
        "compare words of equal length. The last column always guesses the ten commonest words. "
        "A decoder that favours common words has a higher accuracy, and a higher chance too."
    )
    title = "Gains, with controls"
    if impostors(study) and OLDER_GAIN not in keys:
        title += f", for the participant with {WORD_PARTICIPANT}"
    return tables.section(title, study, header, rows, note)
