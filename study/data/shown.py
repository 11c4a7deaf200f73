"""The table of what was shown. The split, the ladder, `check` and the hours all read it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

import eval as metrics
from silentread import Array

PAUSE = 2  # in usual intervals between words
LONGEST_SENTENCE = 100  # words on average; with fewer full stops, the text has no punctuation
NO_ITEM = -1


@dataclass(frozen=True, eq=False)
class Shown:
    """A row for each word shown, in reading order. Folds and subsets only change `is_trial`."""

    words: Array  # as shown
    run: Array  # a number
    group: Array  # a number for the person or session
    item: Array  # a number for what must stay on one side of the split, or NO_ITEM
    onset: Array  # seconds, or NaN
    is_trial: Array
    duration_s: Array  # on the screen, or NaN
    beyond: Array  # (L, columns): the user's own, with --beyond
    embedding: Array  # (L, some): leading components of the language model's states, or none
    dropped: Array  # how many words --where has dropped between this one and the next
    interval_s: Array  # to the next word's onset, or NaN
    before_pause: Array
    ends_sentence: Array

    @classmethod
    def of(cls, words: Array, run: Array, **given: Array) -> Shown:
        """The table, with every column that is not given filled in or worked out."""
        n = len(words)
        onset = given.get("onset", np.full(n, np.nan))
        item = given.get("item", np.full(n, NO_ITEM))
        interval_s = np.full(n, np.nan)
        before_pause = np.zeros(n, bool)
        ends = np.array([metrics.ends_sentence(word) for word in words.tolist()], bool)
        for rows in metrics.rows_by_label(metrics.codes(run)):
            interval_s[rows[:-1]] = np.diff(onset[rows])
            if not np.isnan(interval_s[rows]).all():
                before_pause[rows] = interval_s[rows] > PAUSE * np.nanmedian(interval_s[rows])
            if ends[rows].sum() < len(rows) / LONGEST_SENTENCE:
                ends[rows] |= before_pause[rows]
            ends[rows] |= np.r_[item[rows[1:]] != item[rows[:-1]], True]

        filled = cls(
            words=words,
            run=run,
            group=np.zeros(n, int),
            item=item,
            onset=onset,
            is_trial=np.ones(n, bool),
            duration_s=np.full(n, np.nan),
            beyond=np.zeros((n, 0)),
            embedding=np.zeros((n, 0), np.float32),
            dropped=np.zeros(n, int),
            interval_s=interval_s,
            before_pause=before_pause,
            ends_sentence=ends,
        )
        return replace(filled, **given)

    def __getitem__(self, rows: Array) -> Shown:
        return Shown(**{name: column[rows] for name, column in vars(self).items()})

    def hours(self, otherwise_s: float) -> float:
        """The time that these words took, where one with no interval took `otherwise_s`."""
        own_s = self.interval_s / (1 + self.dropped)
        return float(np.nan_to_num(own_s, nan=otherwise_s).sum() / 3600)

    def marked(self, is_trial: Array) -> tuple[Shown, Array]:
        """With other trials, and without the runs that then have none; and which rows those are."""
        rows = np.isin(self.run, self.run[is_trial])
        return replace(self, is_trial=is_trial)[rows], rows


def join(tables: Sequence[Shown]) -> Shown:
    columns = [vars(table) for table in tables]
    return Shown(**{name: np.concatenate([own[name] for own in columns]) for name in columns[0]})
