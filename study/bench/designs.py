"""Made-up studies as labs design them, through `analyse` from end to end. All EEG is simulated."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

import dsi24
import eval as metrics
import llama_embed
import study
from eval import Array
from study import text
from study.data import simulate
from study.decoders.jobs import PRESETS

RATE = 50
CHANNELS = 6
PROSE = [word.strip('"') for passage in simulate.passages(None) for word in passage]
PROSE = [word for word in PROSE if metrics.core(word)]
SENTENCES = [s.split() for s in re.findall(r"(?<=\. )[A-Z][A-Za-z ,]+\.", " ".join(PROSE))]
SENTENCES = [words for words in SENTENCES if 4 < len(words) < 20]
VOCABULARY = sorted({word for word in PROSE if word.isalpha() and word.islower()})


class Session(NamedTuple):
    """What one recording shows."""

    words: list[str]
    pause: Array  # whether one follows each word
    state: Array  # of each word's block


def record(
    path: Path, words: list[str], interval_s: Array, response: Array, rng: Generator, **columns: Any
) -> None:
    """10 µV of noise. Each column of `response`, in µV, has a channel, 0.2 to 0.3 s into a word."""
    onsets = np.round(RATE * (2 + np.cumsum(interval_s) - interval_s)).astype(int)
    eeg = rng.normal(0, 10, (CHANNELS, onsets[-1] + 2 * RATE))
    response = np.reshape(response, (len(words), -1))
    for lag in range(10, 15):
        eeg[: response.shape[1], onsets + lag] += response.T
    path.parent.mkdir(exist_ok=True)
    np.savez(path, eeg=eeg, rate=RATE, channels=dsi24.CHANNELS[:CHANNELS], simulated="design")
    table = {"word": words, "onset": onsets / RATE, **columns}
    rows = [table, *zip(*table.values(), strict=True)]
    path.with_suffix(".tsv").write_text(
        "".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-8"
    )


def analyse(folder: Path, **options: Any) -> Any:
    fixed = {"channels": "all", "rate_hz": RATE, "cache": folder / "cache"}
    return study.analyse(folder / "data", folder / "out", **fixed | options)


def since(ends: Array) -> Array:
    """For each word, how many have come since the last one that ends something."""
    index = np.arange(len(ends))
    return index - np.maximum.accumulate(index * np.r_[True, ends[:-1]])


def embeddings(words: list[str], llm: Any = PRESETS["quick"].llm) -> Array:
    """The leading components of the words' layer 0, with an SD of 1."""
    distinct, row = np.unique([*map(metrics.core, words)], return_inverse=True)
    x = llama_embed.mean_embeddings(distinct.tolist(), llm).numpy()
    x = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)[0][row, :CHANNELS]
    return x / x.std(axis=0)


# What is shown, to each of so many people


def prose(people: int, length: int, rng: Generator) -> list[Session]:
    first = rng.integers(len(PROSE) - people * length)
    texts = np.reshape(PROSE[first:][: people * length], (people, length)).tolist()
    pauses = rng.random() < 0.5
    ends = [np.array([pauses and metrics.ends_sentence(x) for x in words]) for words in texts]
    return [Session(*own, np.zeros(length)) for own in zip(texts, ends, strict=True)]


def sentences(people: int, length: int, rng: Generator) -> list[Session]:
    """The same ones in each person's own order, in half of the studies with no punctuation."""
    form = metrics.core if rng.random() < 0.5 else str
    chosen = rng.permutation(len(SENTENCES))[: length // 10]
    sessions = []
    for _ in range(people):
        own = [SENTENCES[k] for k in rng.permutation(chosen)]
        pause = np.array([i == len(words) - 1 for words in own for i in range(len(words))])
        words = [form(word) for words in own for word in words]
        sessions.append(Session(words, pause, np.zeros(len(words))))
    return sessions


def fixed_list(people: int, length: int, rng: Generator) -> list[Session]:
    words = rng.choice(VOCABULARY, length, replace=False).tolist()
    between = rng.integers(10, 60)
    return [Session(words, np.arange(1, length + 1) % between == 0, np.zeros(length))] * people


def shuffled_lists(people: int, length: int, rng: Generator) -> list[Session]:
    words = rng.choice(VOCABULARY, rng.integers(20, 100), replace=False)
    pause = np.arange(1, length + 1) % 50 == 0
    lists = [rng.choice(words, length).tolist() for _ in range(people)]
    return [Session(own, pause, np.zeros(length)) for own in lists]


def blocks(people: int, length: int, rng: Generator) -> list[Session]:
    """Of 3 to 200 words of one category: an end of one of the embedding's components."""
    order = np.argsort(embeddings(VOCABULARY)[:, rng.integers(CHANNELS)])
    categories = np.array(VOCABULARY)[[order[:30], order[-30:]]]
    size = round(np.exp(rng.uniform(np.log(3), np.log(200))))
    block = np.arange(length) // size
    pause = (np.diff(block, append=0) != 0) & (rng.random() < 0.5)
    lists = [categories[block % 2, rng.integers(30, size=length)] for _ in range(people)]
    return [Session(own.tolist(), pause, block % 2) for own in lists]


MATERIALS = prose, sentences, fixed_list, shuffled_lists, blocks
PACES: list[Callable[[list[str], Generator], Array]] = [
    lambda words, rng: np.full(len(words), 0.6),
    lambda words, rng: rng.uniform(0.5, 0.9, len(words)),
    lambda words, rng: 0.4 + 0.06 * np.array([len(re.findall("[aeiouy]+", x)) for x in words]),
]


def _design_facts(session: Session, interval_s: Array, vectors: Array) -> list[Array]:
    """All that the design tells of each word: counts, or else vectors. Never the word."""
    ends = session.pause | np.array([*map(metrics.ends_sentence, session.words)])
    closes = ends | np.array([not word[-1].isalnum() for word in session.words])
    in_steps = np.round(interval_s / 0.06).astype(int)
    counts = [since(ends), since(np.roll(ends, 1)[::-1])[::-1], since(closes), since(session.pause)]
    counts += [in_steps, np.roll(in_steps, 1), np.array([x != x.lower() for x in session.words])]
    # Of the next word only its length: a filter would carry more of it into that word's own window.
    counts.append(np.roll([*map(len, session.words)], -1))
    neighbours = [np.roll(vectors, step, axis=0) for step in (2, 1)]
    return [*(x.astype(int).clip(max=99) for x in counts), *neighbours]


def write_design(folder: Path, rng: Generator, strength: float) -> str:
    """A random design, whose EEG is a random function of it. Returns the kind of material."""
    material = MATERIALS[rng.integers(len(MATERIALS))]
    pace = PACES[rng.integers(len(PACES))]
    people = int(rng.integers(1, 9))
    sessions = material(people, int(np.clip(4000 // people, 600, 1500)), rng)
    vectors = embeddings([word for session in sessions for word in session.words])
    by_person = np.split(vectors, np.cumsum([len(session.words) for session in sessions])[:-1])

    # A few of the facts act, each through a random table or a random matrix.
    weights = rng.normal(size=10) * (rng.random(10) < 0.3)
    tables = rng.normal(size=(10, 100, CHANNELS))
    for person, (session, own) in enumerate(zip(sessions, by_person, strict=True)):
        interval_s = pace(session.words, rng) + 2 * session.pause
        response = 2 * np.outer(session.state, tables[0, -1])
        for fact, weight, table in zip(
            _design_facts(session, interval_s, own), weights, tables, strict=True
        ):
            response += weight * (table[fact] if fact.ndim == 1 else fact @ table[:CHANNELS] / 2)
        record(folder / f"sub-{person}", session.words, interval_s, strength * response, rng)
    return material.__name__.replace("_", " ")


def _analyses(count: int, strength: float) -> list[tuple[str, Any]]:
    found = []
    for seed in range(count):
        with tempfile.TemporaryDirectory() as scratch:
            material = write_design(Path(scratch, "data"), np.random.default_rng(seed), strength)
            found.append((material, analyse(Path(scratch))))
    return found


def design_alone(count: int = 200) -> str:
    verdicts = Counter((material, x["verdict"]) for material, x in _analyses(count, strength=5))
    names = "word", "length", "context", "passage", "nothing"
    materials = sorted({material for material, _ in verdicts})
    rows = [[one, *(str(verdicts[one, name]) for name in names)] for one in materials]
    return text.table([f"EEG of the design alone ({count} studies)", *names], rows)


def null_studies(count: int = 200) -> str:
    """How often anything at all is shown, where the EEG is noise."""
    shown: Counter[str] = Counter()
    for _, found in _analyses(count, strength=0):
        families = {
            "the verdict": [found],
            "people": found["people"].values(),
            "time points": found["time_course"],
            "channels": found["scalp"].values(),
        }
        for name, family in families.items():
            shown[name] += any(member["verdict"] != "nothing" for member in family)
    rows = [[name, str(times)] for name, times in shown.items()]
    return text.table([f"noise ({count} studies)", "anything shown"], rows)
