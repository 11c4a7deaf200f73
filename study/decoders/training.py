"""Runs to scores: train the network, and score it and the linear decoder beside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import eval as metrics
import silentread
from silentread import Array, Checkpoint, Config, Fit, Run
from study import store
from study.data import targets
from study.decoders import fast, linear
from study.decoders.devices import Machine
from study.decoders.results import Scores
from study.evidence.audit import Predictions
from study.evidence.verdict import fit_verdict

# All that decides a result, once the runs are made. The data's own key names the code before that.
CODE = store.digest(
    targets.CODE,
    store.code_digest(
        "silentread.py",
        "eval.py",
        "study/evidence/verdict.py",
        *(f"study/decoders/{name}.py" for name in ("fast", "linear", "training")),
    ),
)


def previous_words(val: Sequence[Run]) -> list[str]:
    """The word shown before each trial, whether or not that one is a trial."""
    return [
        run.words[i - 1] if i else "" for run in val for i in np.flatnonzero(run.included).tolist()
    ]


def groups(val: Sequence[Run]) -> Array | None:
    """A number for each trial's group, if every run has one."""
    if any(run.group is None for run in val):
        return None
    trials_per_run = [run.included.sum() for run in val]
    return metrics.codes([run.group for run in val]).repeat(trials_per_run)


def train_network(
    train: Sequence[Run],
    val: Sequence[Run],
    config: Config,
    machine: Machine,
    resume: Checkpoint | None,
    on_epoch: Callable[[Checkpoint], object],
    on_step: Callable[[], object],
) -> Fit:
    score = partial(
        metrics.score_by_run, seed=config.seed, group=groups(val), previous=previous_words(val)
    )
    return silentread.fit(
        train,
        val,
        config,
        score,
        device=machine.device,
        dtype=machine.dtype,
        speed_up=fast.attach,
        resume=resume,
        on_epoch=on_epoch,
        on_step=on_step,
    )


@dataclass(frozen=True)
class Scored:
    predictions: Predictions
    scores: Scores
    verdict: str
    linear: Scores
    validation_runs: list[str]  # in the order of the lists by run
    selection_free_by_run: list[float]


def score_fit(
    fit: Fit, train: Sequence[Run], val: Sequence[Run], config: Config, machine: Machine
) -> Scored:
    """§2.8 and §2.9 at the selected epoch, and our controls."""
    out = silentread.Evaluation(fit.model, val, config, machine.dtype)
    group = groups(val)
    previous = previous_words(val)
    trials = out.target, out.words, out.run, out.scale, config.seed, group
    scores = metrics.score(out.pred, *trials, previous)
    scores |= metrics.probes(out.predict, *trials, out.position, out.leave_one_out())
    scores |= metrics.selection_free(fit.history[1:])

    pred, target = linear.cca(train, val, config, machine.device)
    linear_scores = metrics.score(
        pred, target, out.words, out.run, seed=config.seed, group=group, previous=previous
    )
    by_group = val if group is None else sorted(val, key=lambda run: str(run.group))
    return Scored(
        predictions=Predictions(
            out.pred, out.target, out.words, out.run, group, out.scale, previous
        ),
        scores=scores,
        verdict=fit_verdict(scores),
        linear=linear_scores,
        validation_runs=[run.name for run in by_group],
        selection_free_by_run=metrics.cross_select(fit.history[1:])["selection_free"].tolist(),
    )
