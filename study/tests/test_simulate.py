"""The stories and the simulated participant."""

import re

import numpy as np
import pytest

from study.data import simulate
from study.data.folder import Data
from study.data.words import read_words
from study.tests.helpers import PASSAGES
from test_silentread import TINY, write


def test_a_gutenberg_download_gives_the_words_of_the_clean_text(tmp_path):
    story = (simulate.STORIES / "01-lighthouse.txt").read_text("utf-8")
    wrapped = re.sub(r"(.{60,}?) ", "\\1\n", story.replace("—", "--").replace(" the ", " _the_ "))
    marks = [f"*** {end} OF THE PROJECT GUTENBERG EBOOK A TALE ***" for end in ("START", "END")]
    book = "\n".join(["\ufeffA preface " * 400, marks[0], wrapped, marks[1], "licence " * 900])
    (tmp_path / "book.txt").write_text(book, "utf-8", newline="\r\n")
    assert simulate.passages(tmp_path / "book.txt") == simulate.passages(
        write(tmp_path / "clean.txt", [story])
    )


def test_the_simulator_follows_the_protocol(simulated, tmp_path):
    first, last = (read_words(simulated / f"run-{r:04d}.tsv") for r in (1, 10))
    assert (first.isi[0], last.isi[0], last.onset[0], last.word) == (0.1, 0, 3, PASSAGES[9])
    jitter = last.duration - [
        {10: 0.6, 11: 0.7, 12: 0.8}.get(len(w), 0.5 if len(w) < 10 else 0.9) for w in last.word
    ]
    assert 0 <= jitter.min() < jitter.max() <= 0.1001
    breaks = np.flatnonzero(np.diff(last.onset) - last.duration[:-1] > 5.99)
    assert breaks[:3].tolist() == [99, 199, 299]
    assert first.exclude.any()
    assert not last.exclude.any()
    assert len(first.word) > len(PASSAGES[0])
    runs = Data(simulated, tmp_path).study(TINY).runs
    assert 0.04 < 1 - np.concatenate([run.included for run in runs]).mean() < 0.11
    with pytest.raises(ValueError, match="never overwritten"):
        simulate.simulate(simulated, 2)
