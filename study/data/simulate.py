"""A simulated participant with a known truth. It tests the pipeline, and says nothing of brains.

Shapes: L words, C channels, S samples, K response components, T samples in a response.
"""

import re
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.sparse
from tqdm import tqdm

import dsi24
from eval import core
from silentread import Array
from study import store
from study.data.tables import read_text
from study.data.words import split_words
from study.text import Refusal

RATE = 600
STORIES = Path(__file__).parent / "stories"
SIGNALS = {  # the responses that each participant has
    "word": ("length", "identity", "passage"),
    "length": ("length",),
    "passage": ("passage",),
    "none": (),
}
# Peak µV for one SD of each code, set so that the quick preset finds each without saturating.
AMPLITUDE_UV = {"length": 5.0, "identity": 5.0, "passage": 12.0, "typography": 2.0}
COMPONENTS = {"identity": 12, "passage": 9, "typography": 4}  # font, size, colour and spacing
SCALP = np.array(  # right and front, for dsi24.CHANNELS
    [(-0.31, 0.95), (0.31, 0.95), (-0.42, 0.52), (0.42, 0.52), (-0.81, 0.59), (0.81, 0.59)]
    + [(0, 0.5), (-0.5, 0), (0.5, 0), (0, 0), (-1, 0), (1, 0), (-0.81, -0.59), (0.81, -0.59)]
    + [(-0.42, -0.52), (0.42, -0.52), (0, -0.5), (-0.31, -0.95), (0.31, -0.95)]
)


def passages(text: Path | None) -> list[list[str]]:
    """§2.2: the text as runs of about 600 words, cut at paragraphs."""
    prose = "\n\n".join(map(read_text, [text] if text else sorted(STORIES.glob("*.txt"))))
    prose = re.split(r"(?im)^\*+ ?start of .*project gutenberg[^*]*\*+", prose)[-1]
    prose = re.split(r"(?im)^(?:\*+ ?)?end of (?:the |this )?project gutenberg", prose)[0]
    runs: list[list[str]] = [[]]
    for paragraph in re.split(r"\n\s*\n", prose.replace("_", "")):  # _italics_
        words = split_words(paragraph)
        for piece in (words[i : i + 300] for i in range(0, len(words), 300)):
            if len(runs[-1]) + len(piece) / 2 > 600:
                runs.append([])
            runs[-1] += piece
    return [run for run in runs if len(run) >= 300]


def topics(runs: list[list[str]]) -> Array:
    """(runs, K) codes for what each passage is about, from which uncommon words it has."""
    index: dict[str, int] = {}
    cells = [
        (r, index.setdefault(word, len(index)))
        for r, run in enumerate(runs)
        for word in sorted(set(map(core, run)))
    ]
    row, column = np.array(cells).T
    rarity = np.log(len(runs) / np.bincount(column))
    uses = scipy.sparse.csr_array(
        (rarity[column] * (np.bincount(column) > 1)[column], (row, column))
    )
    centre = np.eye(len(runs)) - 1 / len(runs)
    axes = np.linalg.eigh(centre @ (uses @ uses.T).toarray() @ centre)[1][:, ::-1]
    k = COMPONENTS["passage"]
    codes = np.pad(axes * np.sign(axes[0] + 1e-12), ((0, 0), (0, k)))[:, :k]
    return k**0.5 * codes / (np.linalg.norm(codes, axis=1, keepdims=True) + 1e-12)


def identity(word: str) -> Array:
    """A random code for a core word. It owes nothing to the language model."""
    return np.random.default_rng(zlib.crc32(core(word).encode())).normal(
        size=COMPONENTS["identity"]
    )


def scalp_map(x: float, y: float) -> Array:
    """(C,) how a source spreads over the electrodes. Signal and noise both pass through this."""
    return np.exp(-((SCALP - (x, y)) ** 2).sum(1) / (2 * 0.5**2))


def responses() -> dict[str, Array]:
    """(K, C, T) µV for each signal, over the 0.9 s after a word appears."""
    rng = np.random.default_rng(0)
    t = np.arange(round(0.9 * RATE)) / RATE

    def wave(x: float, y: float, peak_s: float, width_s: float, hz: float) -> Array:
        course = np.exp(-(((t - peak_s) / width_s) ** 2) / 2) * np.cos(
            2 * np.pi * hz * (t - peak_s)
        )
        return np.outer(scalp_map(x, y), course)

    u = rng.uniform
    shapes = {
        "length": [wave(0, -0.9, 0.15, 0.04, 7)],  # early and occipital
        "identity": [  # later, temporal and parietal, of falling strength
            wave(u(-1, 1), u(-0.7, 0), u(0.25, 0.6), 0.05, u(3, 9)) / (1 + k) ** 0.5
            for k in range(COMPONENTS["identity"])
        ],
        "passage": [
            wave(x, y, 0.25, 0.12, 3 + k % 2)
            for k, (x, y) in enumerate(SCALP[::2][: COMPONENTS["passage"]])
        ],
        "typography": [
            wave(u(-0.5, 0.5), -0.9, u(0.08, 0.14), 0.02, 10)
            for _ in range(COMPONENTS["typography"])
        ],
    }
    out = {name: AMPLITUDE_UV[name] * np.array(shape) for name, shape in shapes.items()}
    out["onset"] = 6 * wave(0, -0.8, 0.11, 0.05, 6)[None]  # the same for every word
    out["press"] = 10 * wave(-0.5, 0, 0.5, 0.1, 1)[None]
    return out


def noise(samples: int, rng: np.random.Generator) -> Array:
    """(C, S) µV: 1/f and alpha from a source under each electrode, drift, mains and blinks."""
    n = scipy.fft.next_fast_len(samples, real=True)
    t = np.arange(samples) / RATE
    hz = scipy.fft.rfftfreq(n, 1 / RATE)
    alpha = np.outer(0.6 - 0.5 * SCALP[:, 1], np.exp(-((hz - 10) ** 2) / 2))  # most at the back
    density = (6 / np.maximum(hz, 0.1) + 4 * alpha).astype(np.float32)  # µV² per Hz
    spectrum = rng.standard_normal((*density.shape, 2), np.float32).view(np.complex64)[..., 0]
    sources = scipy.fft.irfft(spectrum * np.sqrt(density * (RATE * n / 4)), n)[:, :samples]
    eeg = np.array([scalp_map(*place) for place in SCALP], np.float32) @ sources
    for x in eeg:
        x += 4 * rng.standard_normal(samples, np.float32) + rng.normal(0, 30)  # the sensor's own
    slow = np.array([t / t[-1], np.sin(2 * np.pi * 50 * t)], np.float32)
    eeg += (rng.normal(size=(len(eeg), 2)) * (40, 8)).astype(np.float32) @ slow
    blink = np.outer(scalp_map(0, 1.1), np.hanning(round(0.25 * RATE)))
    for start in rng.integers(0, samples - RATE, rng.poisson(0.125 * t[-1])):
        eeg[:, start : start + blink.shape[1]] += rng.uniform(200, 300) * blink
    return eeg


class Passage(NamedTuple):
    """What one run is made from."""

    path: Path
    text: list[str]
    topic: Array
    early: float  # how far through the study it comes, from 0 to 1
    signal: str
    seed: tuple[int, int]


def write_run(passage: Passage) -> None:
    """§2.2: present one passage."""
    path, text, topic, early, signal, seed = passage
    rng = np.random.default_rng(seed)
    one_back = early < 184 / 393
    isi_s = 0.1 if early < 171 / 393 else 0.0
    shown = 1 + one_back * (rng.random(len(text)) < 0.02)  # a one-back target repeats a word
    words = np.repeat(text, shown).tolist()
    target = np.r_[False, np.diff(np.repeat(np.arange(len(text)), shown)) == 0]
    pressed = target | (one_back & (rng.random(len(words)) < 0.002))  # with false alarms

    letters = np.array([len(word) for word in words])
    duration_s = 0.5 + 0.1 * (letters - 9).clip(0, 4) + rng.uniform(0, 0.1, len(words))
    pause_s = isi_s + 6 * (np.arange(1, len(words) + 1) % 100 == 0)
    onsets = np.round(RATE * (3 + np.r_[0, np.cumsum(duration_s + pause_s)[:-1]])).astype(int)
    codes = {
        "length": (np.log(letters)[:, None] - 1.35) / 0.55,
        "identity": np.array([identity(word) for word in words]),
        "passage": np.tile(topic, (len(words), 1)),
        "typography": rng.normal(size=(len(words), COMPONENTS["typography"])),
        "onset": np.ones((len(words), 1)),
        "press": pressed[:, None],
    }
    present = (*SIGNALS[signal], "typography", "onset", "press")
    shapes = responses()
    code = np.concatenate([codes[name] for name in present], axis=1, dtype=np.float32)  # (L, K)
    evoked = np.tensordot(code, np.concatenate([shapes[n] for n in present], dtype=np.float32), 1)

    eeg = noise(onsets[-1] + 3 * RATE, rng)
    trigger = np.zeros(eeg.shape[1], np.uint8)
    for onset, response in zip(onsets, evoked, strict=True):  # neighbours' responses overlap
        eeg[:, onset : onset + response.shape[1]] += response
        trigger[onset : onset + RATE // 30] = 1
    np.savez(
        path,
        eeg=eeg.astype(np.float16),
        rate=RATE,
        channels=dsi24.CHANNELS,
        trigger=trigger,
        simulated=signal,
    )
    quoted = ['"' + word.replace('"', '""') + '"' if '"' in word else word for word in words]
    rows = zip(quoted, onsets / RATE, duration_s, pressed, strict=True)
    table = "".join(f"{w}\t{on:.5f}\t{d:.4f}\t{isi_s:g}\t{x:d}\n" for w, on, d, x in rows)
    path.with_suffix(".tsv").write_text("word\tonset\tduration\tisi\texclude\n" + table, "utf-8")


def _one_by_one(function: Callable[[Passage], None], items: list[Passage], name: str) -> Iterable:
    return map(function, tqdm(items, name, delay=2, leave=False))


def simulate(
    folder: Path,
    runs: int,
    signal: str = "word",
    text: Path | None = None,
    seed: int = 0,
    each: Callable[..., Iterable] = _one_by_one,
) -> None:
    """Write an ordinary data folder of simulated runs."""
    if store.is_occupied(folder):
        raise Refusal(f"{folder} is not an empty folder, and data are never overwritten")
    if seed < 0:
        raise Refusal(f"seed is {seed}; choose one from 0 up")
    texts = passages(text)
    if not 1 <= runs <= len(texts):
        raise Refusal(
            f"the text gives {len(texts)} runs of about 600 words, not {runs}; "
            "choose fewer runs, or a longer --text"
        )
    with store.whole_folder(folder.resolve()) as partial:
        todo = [
            Passage(partial / f"run-{r + 1:04d}.npz", texts[r], topic, r / runs, signal, (seed, r))
            for r, topic in enumerate(topics(texts[:runs]))
        ]
        list(each(write_run, todo, f"simulating ({signal})"))
