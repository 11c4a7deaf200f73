"""Made-up runs in which markers with other codes keep the words' beat. No --event is given."""

from collections import Counter

import numpy as np

from study import text
from study.data import onsets
from study.data.markers import Markers
from study.data.signals import Signal
from study.data.words import Words

RATE = 500


def outcome(seed: int) -> str:
    """Whether a random design is read "right", read "wrong" or "refused"."""
    rng = np.random.default_rng(seed)
    beat_s = rng.choice([0.25, 0.3, 0.5, 0.6, 1.0])
    lengths = rng.integers(3, 14, rng.integers(4, 25))
    if rng.random() < 0.3:
        lengths[:] = lengths[0]
    first = np.r_[0, lengths.cumsum()[:-1]]
    last = lengths.cumsum() - 1
    n = lengths.sum()

    steps_s = np.full(n, beat_s * rng.choice([1, 1, 1, 2]))  # 2 leaves a beat between words
    has_gaps = steps_s[0] > beat_s
    pauses = [0, 2, 3, rng.uniform(3, 6, len(first))]
    steps_s[first] += beat_s * pauses[rng.integers(1 - has_gaps, 4)]
    true_s = 5 + steps_s.cumsum()
    others = {
        "fixation": true_s[first] - beat_s,
        "full stop": true_s[last] + beat_s,
        "start": true_s[:1] - beat_s * rng.integers(1, 3),
        "end": true_s[-1:] + beat_s * rng.integers(1, 3),
        "cue": true_s - beat_s if has_gaps else true_s[:0],
    }
    marks = {code: times for code, times in others.items() if rng.random() < 0.4}
    marks = marks or {"fixation": others["fixation"]}

    code = rng.choice(["word", "noun", "verb"][: rng.choice([1, 1, 1, 3])], n).astype(object)
    if rng.random() < 0.2:
        code[rng.choice([first, last])] = "critical"
    spare = sum(len(times) for name, times in marks.items() if name != "cue")
    heard = np.ones(n, bool)
    missed: list = [[], [], [0], [n - 1], rng.choice(n, 3), rng.choice(n, spare)]
    heard[missed[rng.integers(6)]] = False
    times_s = np.concatenate([true_s[heard], *marks.values()])
    codes = [*code[heard], *(name for name, times in marks.items() for _ in times)]
    lost = np.zeros(round(RATE * (true_s[-1] + 9)), bool)
    signal = Signal(RATE, {}, [], lost, annotations=Markers.of(times_s, codes))

    kind = rng.choice(["words", "log", "onset", "onset off"])
    off_s = beat_s * rng.choice([-2, -1, 1]) if kind == "onset off" else 0
    words = Words(
        word=["word"] * n,
        exclude=np.zeros(n, bool),
        onset=true_s + off_s if kind.startswith("onset") else None,
        shown_at=true_s + 77 + rng.uniform(-0.004, 0.004, n) if kind == "log" else None,
    )
    try:
        found_s = onsets.onsets_s(signal, words)
    except text.Refusal:
        return "refused"
    return "wrong" if (np.abs(found_s - true_s) > 0.001).any() else "right"


def outcomes(designs: int = 700) -> str:
    counts = Counter(map(outcome, range(designs)))
    names = ["right", "refused", "wrong"]
    return text.table(names, [[str(counts[name]) for name in names]])
