"""The strongest claim that a decoder's scores support."""

from __future__ import annotations

from collections.abc import Mapping


def _shown(scores: Mapping[str, float], *keys: str) -> bool:
    return all(scores[f"{key}_low"] > 0 for key in keys)


def _without_words(scores: Mapping[str, float]) -> str:
    return "passage" if _shown(scores, "overall", "context_tracking") else "nothing"


def verdict(scores: Mapping[str, float]) -> str:
    """One of word, length, passage and nothing, from `eval.score`."""
    if not _shown(scores, "within_run"):
        return _without_words(scores)
    return "word" if _shown(scores, "length_matched") else "length"


def fit_verdict(scores: Mapping[str, float]) -> str:
    """A fit is judged selection-free, less what position earns, and needs the trial's own EEG."""
    if not _shown(scores, "selection_free_position_corrected", "current_trial_exact"):
        return _without_words(scores)
    beyond_length = _shown(scores, "selection_free_length_matched_position_corrected")
    return "word" if beyond_length else "length"
