"""What the evidence needs to know of a decoder's validation runs, beside its predictions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import eval as metrics
import silentread
from silentread import Array, Config, Run
from study.evidence.predictions import MOST_LATER_WORDS, Predictions

FASTEST_WORD_S = 0.25  # assumed for cut epochs, which do not tell when the next word came


def later_words(runs: Sequence[Run], config: Config) -> int:
    """How many later words have appeared by the end of a window, in 99% of trials; at least 1."""
    counts = []
    for run in runs:
        rate_hz = run.rate_hz or config.rate_hz
        ends = silentread.window_starts(run, config) + round(config.window_s * rate_hz)
        onsets = np.maximum.accumulate(run.onsets)  # a word with no onset joins the one before
        reached = np.searchsorted(onsets, ends) - 1 - np.arange(len(ends))
        if run.lost is not None and len(onsets) > 1:
            span = run.lost[max(0, onsets[0]) : max(0, onsets[-1])]
            if np.count_nonzero(np.diff(span)) > run.included.sum():  # a cut between all words
                reached[:] = math.ceil(config.window_s / FASTEST_WORD_S) - 1
        counts.append(reached[run.included])
    return int(np.clip(np.quantile(np.concatenate(counts), 0.99), 1, MOST_LATER_WORDS))


def labelled(
    pred: Array, shown_target: Array, val: Sequence[Run], every_run: Sequence[Run], config: Config
) -> Predictions:
    """Predictions for the trials of `val`. Runs and groups are numbered as in `every_run`."""
    number = {run.name: i for i, run in enumerate(every_run)}
    lengths = [len(run.words) for run in val]
    is_trial = np.concatenate([run.included for run in val])
    words = np.array([word for run in val for word in run.words])
    run = np.repeat([number[run.name] for run in val], lengths)
    previous = metrics.words_before(words, metrics.codes(run))
    group = None
    if all(run.group is not None for run in every_run):
        group = metrics.codes([run.group for run in every_run])[run]
    item = None
    if val[0].items is not None:
        item = metrics.codes([item for run in val for item in run.items or ()])
    return Predictions(
        pred=pred,
        target=shown_target[is_trial],
        words=words[is_trial],
        run=run[is_trial],
        group=None if group is None else group[is_trial],
        scale=metrics.CLIP_SCALE,
        previous=previous[is_trial],
        shown_target=shown_target,
        shown_words=words,
        shown_run=run,
        shown_group=group,
        shown_item=item,
        is_trial=is_trial,
        later_words=later_words(every_run, config),
    )
