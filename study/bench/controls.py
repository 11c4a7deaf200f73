"""How often the ladder is fooled, its false alarms, its power and its cost, on real targets."""

import resource
import time
from pathlib import Path

import numpy as np

import llama_embed
from study import text
from study.bench import madeup
from study.bench.madeup import Text
from study.data import simulate
from study.decoders.jobs import PRESETS
from study.evidence import ladder

COMPONENTS = 64  # as many as the quick network's shared space has


def real_targets(prose: Path | None) -> Text:
    """The stories, or another text, with the leading components of SmolLM2's layer 0."""
    passages = simulate.passages(prose)
    states = np.concatenate(llama_embed.embed(passages, PRESETS["quick"].llm, [0])[0])
    states -= states.mean(axis=0)
    _, axes = np.linalg.eigh(states.T @ states)
    words = np.concatenate(passages)
    return Text(words, states @ axes[:, -COMPONENTS:], np.zeros(len(words), int))


def look_alikes(prose: Path | None, seeds: int = 100) -> str:
    corpus = real_targets(prose)
    rows = []
    for name in madeup.LOOK_ALIKES:
        verdicts = [madeup.verdict_on(name, corpus, seed) for seed in range(seeds)]
        rows.append([name, *(str(verdicts.count(one)) for one in ("word", "length", "context"))])
    return text.table([f"the predictions know ({seeds} seeds)", "word", "length", "context"], rows)


def false_alarms(prose: Path | None, seeds: int = 1000) -> str:
    """With shared text, everyone's noise is partly the same."""
    corpus = real_targets(prose)
    corpus = corpus._replace(target=corpus.target[:, -16:])
    designs = {
        "one run": madeup.one_run,
        "8 runs": lambda corpus, rng: madeup.excerpt(corpus, 8, 300, rng),
        "10 readers of one text": lambda c, rng: madeup.excerpt(c, 1, 300, rng).read_by(10),
    }
    rows = []
    for name, design in designs.items():
        above = np.zeros(len(ladder.RUNGS))
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            part = design(corpus, rng)
            pred = madeup.noise(part, rng)
            if part.group is not None:
                pred += np.tile(madeup.noise(part, rng)[part.run == 0], (10, 1))
            scores = madeup.ladder_of(pred, part)
            above += [scores[f"{key}_low"] > 0 for key in ladder.RUNGS]
        rows.append([name, *(f"{share:.1%}" for share in above / seeds)])
    return text.table([f"above zero ({seeds} null seeds)", *ladder.RUNGS], rows)


def power(prose: Path | None, seeds: int = 40) -> str:
    """A weak word decoder, in runs of 280 trials."""
    corpus = real_targets(prose)
    rows = []
    for runs in (3, 4, 6, 8, 12):
        found = 0
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            part = madeup.excerpt(corpus, runs, 280, rng)
            pred = madeup.with_noise(part.target, rng, 60)
            found += ladder.verdict(madeup.ladder_of(pred, part)) == "word"
        rows.append([f"{280 * runs:,}", f"{found / seeds:.0%}"])
    return text.table(["trials", "verdict is word"], rows)


def comparisons(prose: Path | None, count: int = 200) -> str:
    """How often `audit A B` names a winner, by either of its two rungs, and how often it is A."""
    corpus = real_targets(prose)
    corpus = corpus._replace(target=corpus.target[:, -16:])
    rows = []
    for strength in (1.0, 0.5):
        found = [madeup.comparison(corpus, seed, strength) for seed in range(count)]
        named = sum({x["better"], x["better_beyond_length"]} != {"neither"} for x in found)
        wins = sum(x["better"] == "A" for x in found)
        rows.append([f"{strength:.0%}", str(named), str(wins)])
    return text.table([f"B's share of A's d′ ({count} comparisons)", "any winner", "A wins"], rows)


def cost(prose: Path | None) -> str:
    corpus = real_targets(prose)
    rng = np.random.default_rng(0)
    rows = []
    for trials in (50_000, 500_000):
        chosen = rng.integers(len(corpus.words), size=trials)
        target = corpus.target[chosen] @ rng.standard_normal((COMPONENTS, 256), np.float32)
        pred = rng.standard_normal(target.shape, np.float32)
        start = time.perf_counter()
        ladder.ladder(pred, target, corpus.words[chosen], np.arange(trials) // 560)
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        rows.append([f"{trials:,}", f"{time.perf_counter() - start:.1f}", f"{peak_gb:.1f}"])
    return text.table(["trials of 256 features", "s", "GB, with the input"], rows)
