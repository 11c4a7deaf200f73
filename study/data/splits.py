"""§2.7 for designs that the paper's split cannot serve: by sentence or item, and in every fold.

The paper holds out whole runs. Where everyone reads the same sentences in another order, all runs
share text. Then each run is on both sides, and on each the other side's sentences are excluded.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import eval as metrics
import silentread
from silentread import FOLDS, Array, Config, Run
from study import store

CODE = store.code_digest("study/data/splits.py")
PAUSE = 1.5  # in usual intervals between words: it ends a sentence where no punctuation does
LONGEST_SENTENCE = 100  # words on average; with fewer full stops, the text has no punctuation


class Folds(NamedTuple):
    held_out: str  # "text" or "group" for whole runs, or else "item" or "sentence"
    of_word: list[Array]  # for each run, the fold from 1 to 5 in which each word validates

    @property
    def numbers(self) -> list[int]:
        return np.unique(np.concatenate(self.of_word)).tolist()


def _sentence_starts(recording: Sequence[Run]) -> Array:
    """For the runs that were cut from one recording, whether each word starts a sentence."""
    words = [word for run in recording for word in run.words]
    if recording[0].items is not None:
        items = np.concatenate([np.asarray(run.items) for run in recording])
        return np.r_[True, items[1:] != items[:-1]]
    ends = np.array([metrics.ends_sentence(word) for word in words], bool)
    if ends.sum() < len(words) / LONGEST_SENTENCE and len(words) > 1:
        gaps = np.diff(np.concatenate([run.onsets for run in recording]))
        ends[:-1] |= gaps > PAUSE * np.median(gaps)
    return np.r_[True, ends[:-1]]


def _by_sentence(runs: Sequence[Run]) -> list[Array]:
    """For each word of each run, a label shared by all sentences that a text or an item links."""
    numbers: dict[tuple, int] = {}  # of each distinct sentence
    sentence = []  # for each word
    for _, same in itertools.groupby(
        runs, key=lambda run: run.name.rpartition(" #")[0] or run.name
    ):
        recording = list(same)
        words = [word for run in recording for word in run.words]
        borders = [*np.flatnonzero(_sentence_starts(recording)).tolist(), len(words)]
        for start, end in itertools.pairwise(borders):
            sentence += [numbers.setdefault(tuple(words[start:end]), len(numbers))] * (end - start)
    label = np.array(silentread.linked_texts(list(numbers)))[sentence]
    if runs[0].items is not None:  # versions of one item stay together too
        item = len(numbers) + metrics.codes([x for run in runs for x in run.items or ()])
        links = coo_array((np.ones(len(label)), (label, item)), shape=(item.max() + 1,) * 2)
        label = connected_components(links, directed=False)[1][label]
    return np.split(label, np.cumsum([len(run.words) for run in runs])[:-1])


def _dealt(labels: Sequence) -> Array:
    fold = np.zeros(len(labels), int)
    for number, members in enumerate(silentread.assign_folds(labels), 1):
        fold[members] = number
    return fold


def _can_validate(fold: Array, words: Sequence[int] | Array, every_fold: bool) -> bool:
    """Whether the first fold holds at most half the runs, or each fold under half the words."""
    if every_fold:
        return bool(np.bincount(fold, weights=words).max() < np.sum(words) / 2)
    return bool(np.count_nonzero(fold == 1) <= len(fold) / 2)


def assign(runs: Sequence[Run], config: Config, every_fold: bool = False) -> Folds:
    """By group if asked, by item if there are items, and else by run if the text allows it."""
    if config.hold_out == "group" or runs[0].items is None:
        fold = _dealt(silentread.split_labels(runs, config))
        sizes = [len(run.words) for run in runs]
        if _can_validate(fold, sizes, every_fold and config.hold_out == "text"):
            of_word = [np.full(len(run.words), own) for run, own in zip(runs, fold, strict=True)]
            return Folds(config.hold_out, of_word)
        if config.hold_out == "group":
            raise ValueError(
                f"cannot split: {len(runs)} runs make {len({run.group for run in runs})} groups, "
                "and a fold would hold more than half of the runs; add groups, or --hold-out text"
            )

    labels = _by_sentence(runs)
    fold = _dealt(np.concatenate(labels).tolist())
    if fold.max() < FOLDS or not _can_validate(fold, np.ones(len(fold)), every_fold=True):
        raise ValueError(
            f"cannot split: {len(runs)} runs share their text or are too few, and their "
            f"{'sentences' if runs[0].items is None else 'items'} make "
            f"{len(set(np.concatenate(labels).tolist()))} sets with no text in common; name with "
            "--item-column a column that labels the same text alike for everyone, or give "
            "--hold-out group"
        )
    of_word = np.split(fold, np.cumsum([len(run.words) for run in runs])[:-1])
    return Folds("sentence" if runs[0].items is None else "item", of_word)


def only(run: Run, kept: Array) -> Run:
    """The run with all its words, of which only the `kept` (L,) can be trials."""
    reasons = np.where(run.included & ~kept, "on the other side of the split", run.reasons or "")
    return replace(run, excluded=~(run.included & kept), reasons=reasons.tolist())


def sides(runs: Sequence[Run], folds: Folds, config: Config) -> tuple[list[Run], list[Run]]:
    """Training and validation runs. Those with no trials go last, so as not to move the split."""
    for run in runs:
        if run.rate_hz != runs[0].rate_hz:
            raise ValueError(
                f"{run.name} is at {run.rate_hz:g} Hz and {runs[0].name} at "
                f"{runs[0].rate_hz:g}; cut epochs keep their rate, so resample them to one"
            )
    if folds.held_out in ("text", "group"):
        train, val = silentread.split(runs, config)
    else:
        held = [fold == config.fold for fold in folds.of_word]
        train = [only(run, ~words) for run, words in zip(runs, held, strict=True)]
        val = [only(run, words) for run, words in zip(runs, held, strict=True)]
        train, val = silentread.subsets(train, val, config)
    train = [run for run in train if run.included.sum() > 1]
    val = [run for run in val if run.included.sum() > 1]
    if not train or not val:
        raise ValueError(
            f"a side of fold {config.fold} has only rejected trials; choose another --fold, or "
            "raise --reject-uv"
        )
    return train, val
