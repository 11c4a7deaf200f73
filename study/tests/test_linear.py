"""The linear decoder."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch

import silentread
from silentread import Config, Run
from study.decoders import labels, linear
from study.evidence import audit
from test_silentread import TINY, planted

CPU = torch.device("cpu")


def dprime(runs, config=TINY):
    train, val = silentread.split(runs, config)
    pred, target = linear.fit_and_predict(train, val, config, CPU)
    return audit.ladder_scores(audit.pooled_terms(labels.labelled(pred, target, val, runs, config)))


def test_it_finds_a_planted_signal():
    assert dprime(planted(30, 200))["dprime_low"] > 2


def test_it_finds_nothing_in_noise():
    scores = dprime(planted(30, 200, strength=0))
    assert scores["dprime_low"] < 0 < scores["dprime_high"]


def test_a_persons_gain_and_offset_change_nothing():
    runs = planted(20, 100, strength=0.5, group=lambda r: str(r % 2))
    other = [replace(run, eeg=run.eeg / 4 + 9) if run.group == "1" else run for run in runs]
    assert dprime(other) == pytest.approx(dprime(runs), abs=1e-3)


def correlated(features, width):
    torch.manual_seed(0)
    y = torch.randn(3000, width) + 5
    return y @ torch.randn(width, features) * 0.05 + torch.randn(3000, features) - 7, y


def test_moments_add_up_to_the_covariance_of_all_trials():
    x, y = correlated(6, 4)
    cxx, cxy, cyy = (
        linear.total([linear.Moments.of(x[:700], y[:700]), linear.Moments.of(x[700:], y[700:])])
    ).covariances()
    expected = np.cov(torch.cat([x, y], dim=1).T, bias=True)
    np.testing.assert_allclose(
        torch.cat([torch.hstack([cxx, cxy]), torch.hstack([cxy.T, cyy])]), expected, atol=1e-5
    )


@pytest.mark.parametrize("features, width", [(40, 25), (25, 40)])
def test_the_components_are_those_of_the_generalised_eigenproblem(features, width):
    trials = linear.Moments.of(*correlated(features, width))
    cxx, cxy, cyy = (c.numpy() for c in trials.covariances())
    cxx, cyy = (c + s * np.trace(c) / len(c) * np.eye(len(c)) for c, s in ((cxx, 0.1), (cyy, 1)))
    squares, axes = scipy.linalg.eigh(cxy.T @ np.linalg.solve(cxx, cxy), cyy)
    correlation = np.sqrt(squares[::-1][:17])
    decoder = linear.Solver(trials).solve(linear.Shrinkage(0.1, 1))
    np.testing.assert_allclose(decoder.target_weights.abs(), np.abs(axes[:, :-17:-1]), atol=1e-5)
    np.testing.assert_allclose(decoder.trust, 1 - correlation[16] / correlation[:16], atol=1e-5)


@pytest.mark.parametrize(
    "gap, window_s, expected", [(50, 0.5, 1), (25, 0.5, 1), (20, 0.5, 2), (25, 0.9, 3)]
)
def test_later_words_are_those_that_appear_inside_a_window(gap, window_s, expected):
    run = Run(np.zeros((19, 9000)), gap * np.arange(100), ["word"] * 100, rate_hz=100)
    assert labels.later_words([run], Config(window_s=window_s)) == expected
