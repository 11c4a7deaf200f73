"""The linear decoder."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch

from silentread import Config, Run
from study.data.folder import Study
from study.data.shown import Shown
from study.decoders import jobs, linear
from test_silentread import TINY, planted

CPU = torch.device("cpu")
EVERY = np.ones(3000, bool)


def correlated(channels, bins, width):
    """Trials whose EEG holds a little of four components of their targets."""
    torch.manual_seed(0)
    hidden = torch.randn(3000, 4)
    y = hidden @ torch.randn(4, width) + torch.randn(3000, width) + 5
    sources = torch.einsum("nk,kc,kb->ncb", hidden, torch.randn(4, channels), torch.randn(4, bins))
    x = 0.3 * sources + torch.randn(3000, channels, bins)
    return x, y, linear.Trials(x, [y.numpy()], np.arange(3000), CPU)


@pytest.mark.parametrize("channels, width", [(8, 25), (5, 40)])
def test_the_components_are_those_of_the_generalised_eigenproblem(channels, width):
    x, y, trials = correlated(channels, 5, width)
    f = 5 * channels
    covariance = np.cov(torch.cat([x.flatten(1), y], dim=1).T, bias=True)
    cxx, cxy, cyy = covariance[:f, :f], covariance[:f, f:], covariance[f:, f:]
    cxx, cyy = (c + s * np.trace(c) / len(c) * np.eye(len(c)) for c, s in ((cxx, 0.1), (cyy, 1)))
    squares, axes = scipy.linalg.eigh(cxy.T @ np.linalg.solve(cxx, cxy), cyy)
    correlation = np.sqrt(squares[::-1][:17])

    first = np.arange(3000) < 700  # moments add up
    decoder = trials.solve(trials.moments(first) + trials.moments(~first), (0.1, 1))
    np.testing.assert_allclose(decoder.target_weights.abs(), np.abs(axes[:, :-17:-1]), atol=1e-4)
    np.testing.assert_allclose(decoder.trust, 1 - correlation[16] / correlation[:16], atol=1e-4)


def test_a_decoder_of_leading_components_takes_whole_trials_and_targets():
    x, y, trials = correlated(100, 2, 700)
    reduced = trials.solve(trials.moments(EVERY), (0.1, 1))
    whole = trials.unreduced(reduced)
    pred = whole.predict(x.flatten(1))
    target = whole.embed_target(y)
    assert (trials.x.shape[1], trials.y.shape[1]) == (128, 576)
    torch.testing.assert_close(pred, reduced.predict(trials.x), atol=1e-4, rtol=0)
    torch.testing.assert_close(target, reduced.embed_target(trials.y), atol=1e-4, rtol=0)
    assert np.corrcoef(pred[:, 0], target[:, 0])[0, 1] > 0.9


def test_a_persons_gain_and_offset_change_nothing():
    runs = planted(4, group=lambda r: str(r % 2))
    other = [replace(run, eeg=run.eeg / 4 + 9) if run.group == "1" else run for run in runs]
    torch.testing.assert_close(linear.features(other, TINY), linear.features(runs, TINY))


@pytest.mark.parametrize(
    "gap, window_s, expected", [(50, 0.5, 1), (25, 0.5, 1), (20, 0.5, 2), (25, 0.9, 3)]
)
def test_later_words_are_those_that_appear_inside_a_window(gap, window_s, expected):
    run = Run(np.zeros((19, 9000)), gap * np.arange(100), ["word"] * 100)
    shown = Shown.of(np.array(run.words), np.zeros(100, int), onset=run.onsets / 100)
    config = Config(rate_hz=100, window_s=window_s)
    assert jobs.later_words(Study([run], shown), config) == expected


@pytest.mark.parametrize("people", [1, 3, 7])
def test_trials_of_a_single_word_still_give_a_decoder(people):
    """The first eighth of a fixed list can lie in one fold, but for a word."""
    rng = np.random.default_rng(people)
    x = torch.from_numpy(rng.standard_normal((200, 2, 5), np.float32))
    row = np.r_[np.zeros(people, int), rng.integers(50, size=200 - people)]
    trials = linear.Trials(x, [rng.standard_normal((50, 576), np.float32)], row, x.device)
    decoder = trials.solve(trials.moments(np.arange(200) < people), linear.SHRINKAGES[0])
    assert decoder.predict(trials.x).isfinite().all()
