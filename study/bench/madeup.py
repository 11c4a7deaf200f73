"""Made-up decoders whose knowledge is known, for the tests and the benchmark of the ladder."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

import eval as metrics
from eval import Array
from study.evidence import ladder, predictions
from study.evidence.audit import Folds, Scores
from study.evidence.compare import compare


class Text(NamedTuple):
    """Natural text with a target for each word."""

    words: Array
    target: Array
    run: Array
    group: Array | None = None

    def read_by(self, people: int) -> Text:
        """Everyone reads this text, as one run."""
        person = np.arange(people).repeat(len(self.words))
        return Text(np.tile(self.words, people), np.tile(self.target, (people, 1)), person, person)


def excerpt(text: Text, runs: int, length: int, rng: Generator) -> Text:
    start = rng.integers(len(text.words) - runs * length)
    rows = slice(start, start + runs * length)
    return Text(text.words[rows], text.target[rows], np.arange(runs * length) // length)


def regress(known: list[Array], text: Text, rng: Generator, noise: float = 1.0) -> Array:
    """The best linear guess at the targets from noisy `known`, learned on these very words.

    That flatters a look-alike: it also learns their accidents.
    """
    x = np.column_stack(known).astype(float)
    x = (x - x.mean(0)) / (x.std(0) + 1e-9)
    centred = text.target - text.target.mean(0)
    weights = np.linalg.lstsq(x, centred, rcond=None)[0]
    return (x + noise * rng.normal(size=x.shape)) @ weights


def with_noise(pred: Array, rng: Generator, noise: float = 1.0) -> Array:
    return pred + noise * pred.std() * rng.normal(size=pred.shape)


def lengths(text: Text) -> Array:
    return np.char.str_len(text.words)


def place_in_sentence(text: Text) -> Array:
    place = np.zeros(len(text.words), int)
    for i in range(1, len(place)):
        place[i] = 0 if metrics.ends_sentence(text.words[i - 1]) else place[i - 1] + 1
    return place


def time_course(text: Text, rng: Generator) -> Array:
    """Everyone's EEG follows the clock alike, and a decoder has learned the text from it."""
    first = text.target[text.run == 0]
    kernel = np.hanning(61) / np.hanning(61).sum()
    smooth = np.apply_along_axis(np.convolve, 0, rng.normal(size=first.shape), kernel, "same")
    return with_noise(np.tile(smooth, (text.run.max() + 1, 1)), rng)


def saved_four_times(text: Text, rng: Generator) -> Array:
    return np.tile(rng.normal(size=(len(text.words) // 4, text.target.shape[1])), (4, 1))


def mixed_lengths(text: Text, rng: Generator) -> Array:
    """As a network's output: a unit vector from the word's length and the next word's."""
    own = np.log(lengths(text))
    pred = regress([own, own**2, np.roll(own, -1), np.roll(own, 1)], text, rng, 0.5)
    return pred / np.linalg.norm(pred, axis=1, keepdims=True)


def many_runs(text: Text, rng: Generator) -> Text:
    return excerpt(text, 10, 560, rng)


def one_run(text: Text, rng: Generator) -> Text:
    return excerpt(text, 1, 560, rng)


def shared_text(text: Text, rng: Generator) -> Text:
    return excerpt(text, 1, 560, rng).read_by(12)


def four_copies(text: Text, rng: Generator) -> Text:
    part = excerpt(text, 3, 560, rng)
    run = np.arange(4 * len(part.words)) // 560
    return Text(np.tile(part.words, 4), np.tile(part.target, (4, 1)), run)


def noise(text: Text, rng: Generator) -> Array:
    return rng.normal(size=text.target.shape)


# By what the predictions know: the design, and the predictions
LOOK_ALIKES: dict[str, tuple[Callable, Callable]] = {
    "the previous word": (many_runs, lambda t, rng: with_noise(np.roll(t.target, 1, 0), rng)),
    "the next word": (many_runs, lambda t, rng: with_noise(np.roll(t.target, -1, 0), rng)),
    "the place in the sentence": (
        many_runs,
        lambda t, rng: regress([place_in_sentence(t) == 0, np.log1p(place_in_sentence(t))], t, rng),
    ),
    "the next word's length": (
        many_runs,
        lambda t, rng: regress([np.log(np.roll(lengths(t), -1))], t, rng),
    ),
    "a time course that 12 readers of one text share": (shared_text, time_course),
    "noise, with each recording saved four times": (four_copies, saved_four_times),
    "noise, in one run": (one_run, noise),
    "the word's exact length": (
        many_runs,
        lambda t, rng: regress([lengths(t) == n for n in range(1, 12)], t, rng, 0.3),
    ),
    "three words' lengths, mixed as by a network": (many_runs, mixed_lengths),
    "the word two back, and the previous word's punctuation": (
        many_runs,
        lambda t, rng: (
            with_noise(np.roll(t.target, 2, 0), rng)
            + regress([np.roll(~np.char.isalpha(t.words), 1)], t, rng)
        ),
    ),
}


def ladder_of(pred: Array, text: Text) -> dict[str, float]:
    return ladder.ladder(pred, text.target, text.words, text.run, text.group)


def verdict_on(name: str, text: Text, seed: int) -> str:
    design, predict = LOOK_ALIKES[name]
    rng = np.random.default_rng(seed)
    part = design(text, rng)
    return ladder.verdict(ladder_of(predict(part, rng), part))


def comparison(text: Text, seed: int, strength_of_b: float = 1.0) -> Scores:
    """Three seeds of a method against three of another, whose d′ is that share of the first's.

    All share the noise of the EEG. A seed has noise of its own, and a strength that varies by 15%.
    """
    rng = np.random.default_rng(seed)
    part = excerpt(text, 5, 560, rng)
    of_eeg = noise(part, rng)

    def fitted(strength: float) -> Folds:
        signal = 0.1 * strength * rng.normal(1, 0.15) * part.target / part.target.std()
        pred = signal + of_eeg + noise(part, rng) / 2
        arrays = dict(pred=pred, target=part.target, words=part.words, run=part.run)
        return predictions.from_arrays(arrays)

    return compare(*([fitted(strength) for _ in range(3)] for strength in (1.0, strength_of_b)))
