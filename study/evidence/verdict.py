"""The strongest claim that a decoder's scores support."""

from __future__ import annotations

from collections.abc import Mapping

from study.evidence.ladder import RUNGS, rungs_shown

VERDICTS = ("nothing", "passage", "context", "length", "word")  # from the weakest claim up
OWN = "own_"  # before the keys of the ladder of what a trial's own EEG adds to a sequence model


def verdict(scores: Mapping[str, float]) -> str:
    """From the ladder and, where that shows nothing, from the paper's gains in mixed pools."""
    shown = rungs_shown(scores)
    if shown and OWN + RUNGS[0] in scores:  # earlier words' EEG can predict a word by context
        own = {key.removeprefix(OWN): x for key, x in scores.items() if key.startswith(OWN)}
        shown = max(1, min(shown, rungs_shown(own)))
    if "dprime_beyond_length" in RUNGS[:shown]:
        return "word"
    if "dprime_beyond_neighbours" in RUNGS[:shown]:
        return "length"
    if shown:
        return "context"
    tracks_passage = all(scores.get(f"{key}_low", 0) > 0 for key in ("overall", "context_tracking"))
    return "passage" if tracks_passage else "nothing"
