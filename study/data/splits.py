"""§2.7 for any design: which words validate in which fold.

The paper holds out whole runs. Where everyone reads the same sentences in another order, all runs
share text. Then each run is on both sides, and on each the other side's sentences are excluded.
A list with no sentences is cut into stretches. Nobody is held out unless that is asked for.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import eval as metrics
import silentread
from silentread import FOLDS, Array, Config
from study.data.folder import Study
from study.data.shown import NO_ITEM, Shown
from study.text import Refusal

STRETCH_WORDS = 50  # or fewer, so that a run has ten stretches


class Split(NamedTuple):
    held_out: str  # "text" or "group" for whole runs, or else "item", "sentence" or "stretch"
    fold: Array  # (L,) from 1 to 5: the one in which each word validates
    shares_text: bool = False  # held-out groups read text that other groups did


def _dealt(labels: Sequence) -> Array:
    """A fold for each label, the same for equal ones."""
    fold = np.zeros(len(labels), int)
    for number, members in enumerate(silentread.assign_folds(labels), 1):
        fold[members] = number
    return fold


def _can_serve(fold: Array, shown: Shown) -> bool:
    """Whether each fold has under half of the words, and none has all of a person's."""
    folds_of_each = [len(set(fold[rows])) for rows in metrics.rows_by_label(shown.group)]
    return bool(np.bincount(fold).max() < len(fold) / 2) and min(folds_of_each) > 1


def _by_group(study: Study, config: Config) -> Split:
    fold = _dealt(silentread.split_labels(study.runs, config))
    if np.bincount(fold).max() > len(fold) / 2:
        raise Refusal(
            f"cannot split: {len(fold)} runs make {study.shown.group.max() + 1} groups, and a "
            "fold would hold more than half of the runs; add groups, or --hold-out text"
        )
    text = silentread.linked_texts([run.words for run in study.runs])
    shares_text = len(set(zip(text, fold, strict=True))) > len(set(text))
    return Split("group", fold[study.shown.run], shares_text)


def _linked(shown: Shown, ends: Array) -> Array:
    """(L,) a label shared by all the pieces that a text or an item links. `ends` cuts them."""
    numbers: dict[tuple, int] = {}  # of each distinct piece
    pieces = np.split(shown.words, np.flatnonzero(ends[:-1]) + 1)
    number = [numbers.setdefault(tuple(piece.tolist()), len(numbers)) for piece in pieces]
    label = np.array(silentread.linked_texts(list(numbers)))[number].repeat([*map(len, pieces)])
    if shown.item[0] == NO_ITEM:
        return label
    item = len(numbers) + shown.item  # versions of one item stay together too
    links = coo_array((np.ones(len(label)), (label, item)), shape=(item.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][label]


def _ways(study: Study, config: Config) -> Iterator[tuple[str, Array]]:
    """What could be held out, the best first, with each word's fold."""
    shown = study.shown
    if shown.item[0] != NO_ITEM:
        yield "item", _dealt(_linked(shown, shown.item != np.roll(shown.item, -1)).tolist())
        return
    yield "text", _dealt(silentread.split_labels(study.runs, config))[shown.run]
    yield "sentence", _dealt(_linked(shown, shown.ends_sentence).tolist())
    lengths = np.bincount(shown.run)
    length = int(np.clip(np.median(lengths) // 10, 1, STRETCH_WORDS))
    starts = np.concatenate([np.arange(count) % length == 0 for count in lengths])
    yield "stretch", _dealt(_linked(shown, np.roll(starts, -1)).tolist())


def assign(study: Study, config: Config) -> Split:
    if config.hold_out == "group":
        return _by_group(study, config)
    for held_out, fold in _ways(study, config):
        enough_folds = held_out == "text" or fold.max() == FOLDS
        if enough_folds and _can_serve(fold, study.shown):
            return Split(held_out, fold)
    raise Refusal(
        f"cannot split: {len(study.runs)} runs have too few parts with no text or item in common "
        "to give five folds that share each person; name with --item-column a column that labels "
        "the same text alike for everyone, or give --hold-out group"
    )


def sides(study: Study, split: Split, config: Config) -> tuple[Array, Array]:
    """(L,) the trials that train, and those that validate, in the fold that `config` names."""
    if split.shares_text:
        silentread.refuse_to_memorise(config)
    run = study.shown.run
    held = split.fold == config.fold
    candidates = [[study.runs[r] for r in np.unique(run[rows])] for rows in (~held, held)]
    train_runs, val_runs = silentread.subsets(candidates[0], candidates[1], config)

    def trials(side: Array, chosen: set) -> Array:
        """Rejection comes last, so as not to move the split. A run needs two trials."""
        side = side & study.shown.is_trial & np.array([own in chosen for own in study.runs])[run]
        side &= np.bincount(run, weights=side)[run] > 1
        if not side.any():
            raise Refusal(
                f"a side of fold {config.fold} has no trials; choose another --fold, or raise "
                "--reject-uv"
            )
        return side

    return trials(~held, set(train_runs)), trials(held, set(val_runs))
