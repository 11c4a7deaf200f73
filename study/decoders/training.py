"""Runs to scores: train the network, and score it and the linear decoder beside it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import eval as metrics
import silentread
from silentread import Checkpoint, Config, Fit, Run
from study import store
from study.data import splits, targets
from study.decoders import fast, labels, linear
from study.decoders.devices import Machine
from study.decoders.results import OVER_LINEAR, Scores
from study.evidence import audit, verdict
from study.evidence.predictions import Predictions

# All that decides a result, once the runs are made. The data's own key names the code before that.
CODE = store.digest(
    targets.CODE,
    splits.CODE,
    store.code_digest(
        "silentread.py",
        "eval.py",
        *(f"study/evidence/{name}.py" for name in ("ladder", "verdict", "audit", "predictions")),
        *(f"study/decoders/{name}.py" for name in ("fast", "labels", "linear", "training")),
        without=("_notes",),
    ),
)


class Sides(NamedTuple):
    """One fold's runs, with targets."""

    train: list[Run]
    val: list[Run]
    linear_train: list[Run]  # the same, with the linear decoder's targets
    linear_val: list[Run]
    every_run: list[Run]  # of the folder, before the split
    held_out: str


class Trained(NamedTuple):
    fit: Fit  # at the selected epoch
    last: dict[str, Tensor]  # the last epoch's weights


def _labels(sides: Sides, config: Config) -> Predictions:
    """The validation trials' labels, with no predictions yet."""
    words = sum(len(run.words) for run in sides.val)
    nothing = np.zeros((words, 0))
    return labels.labelled(nothing, nothing, sides.val, sides.every_run, config)


def train_network(
    sides: Sides,
    config: Config,
    machine: Machine,
    resume: Checkpoint | None,
    on_epoch: Callable[[Checkpoint], object],
    on_step: Callable[[], object],
) -> Trained:
    known = _labels(sides, config)
    last = dict(resume.last) if resume else {}

    def after_epoch(state: Checkpoint) -> None:
        last.update(state.last)
        on_epoch(state)

    fit = silentread.fit(
        sides.train,
        sides.val,
        config,
        partial(metrics.score_by_run, seed=config.seed, group=known.group, previous=known.previous),
        device=machine.device,
        dtype=machine.dtype,
        speed_up=fast.attach,
        resume=resume,
        on_epoch=after_epoch,
        on_step=on_step,
    )
    return Trained(fit, last)


@torch.no_grad()
def _network_predictions(
    trained: Trained, best: silentread.Evaluation, sides: Sides, config: Config, machine: Machine
) -> Predictions:
    """The gains' are the selected epoch's. The ladder's are the last, which nobody chose."""
    model = trained.fit.model
    last = best
    if trained.fit.epoch != config.epochs:
        with torch.random.fork_rng([]):
            model = silentread.Decoder(config, model.target_projection.in_features)
        model.to(machine.device).load_state_dict(trained.last)
        fast.attach(model)
        last = silentread.Evaluation(model, sides.val, config, machine.dtype)
    states = (torch.as_tensor(run.targets).float().to(machine.device) for run in sides.val)
    return replace(
        _labels(sides, config),
        pred=best.pred.cpu().numpy(),
        target=best.target.cpu().numpy(),
        scale=best.scale,
        last_pred=last.pred.cpu().numpy(),
        masked_pred=last.leave_one_out().cpu().numpy() if config.transformer else None,
        shown_target=torch.cat([model.embed_target(x).cpu() for x in states]).numpy(),
    )


@dataclass(frozen=True)
class Scored:
    predictions: Predictions
    linear_predictions: Predictions
    scores: Scores
    linear: Scores
    verdict: str
    linear_verdict: str


def score_both(network: Predictions, baseline: Predictions, seed: int) -> Scored:
    """The gains, the ladder and the verdict of each decoder, and the network's lead."""
    network_terms = audit.pooled_terms(network)
    linear_terms = audit.pooled_terms(baseline)
    scores = audit.gains(network, seed) | audit.ladder_scores(network_terms)
    scores |= audit.by_frequency(network, seed)
    linear_scores = audit.gains(baseline, seed) | audit.ladder_scores(linear_terms)
    lead = audit.difference(network_terms[0], linear_terms[0])
    scores |= {OVER_LINEAR + key: value for key, value in lead.items()}
    return Scored(
        predictions=network,
        linear_predictions=baseline,
        scores=scores,
        linear=linear_scores,
        verdict=verdict.verdict(scores),
        linear_verdict=verdict.verdict(linear_scores),
    )


def score_fit(trained: Trained, sides: Sides, config: Config, machine: Machine) -> Scored:
    """`score_both`, and §2.9's probes and the selection-free gains of the network."""
    best = silentread.Evaluation(trained.fit.model, sides.val, config, machine.dtype)
    network = _network_predictions(trained, best, sides, config, machine)
    pred, target = linear.fit_and_predict(
        sides.linear_train, sides.linear_val, config, machine.device
    )
    baseline = labels.labelled(pred, target, sides.val, sides.every_run, config)
    scored = score_both(network, baseline, config.seed)

    trials = best.target, best.words, best.run, best.scale, config.seed, network.group
    probes = metrics.probes(best.predict, *trials, best.position, best.leave_one_out())
    selection_free = metrics.selection_free(trained.fit.history[1:])
    return replace(scored, scores=scored.scores | probes | selection_free)
