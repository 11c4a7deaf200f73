"""The linear decoder."""

import numpy as np
import pytest
import torch

import eval as metrics
import silentread
from study.decoders import linear
from test_silentread import TINY, planted


@pytest.mark.parametrize("strength, low, high", [(6, 50, 100), (0, -4, 4)])
def test_the_linear_baseline_finds_only_what_is_there(strength, low, high):
    train, val = silentread.split(planted(30, 200, strength), TINY)
    words, run = [word for r in val for word in r.words], np.arange(1200) // 200
    assert (
        low
        < metrics.score(*linear.cca(train, val, TINY, torch.device("cpu")), words, run)[
            "within_run"
        ]
        < high
    )
