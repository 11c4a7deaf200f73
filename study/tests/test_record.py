"""`silentread record`, against the stand-in for libDSI."""

import signal
import subprocess
import time

import numpy as np
import pytest

import dsi24
from study.tests.helpers import BIN
from test_silentread import noise


@pytest.mark.parametrize("how, status", [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_ctrl_c_or_a_kill_leaves_a_readable_recording(tmp_path, libdsi, headset, how, status):
    eeg, path = noise(100_000), tmp_path / "a.csv"
    headset(eeg, mode="slow")
    process = subprocess.Popen(
        [BIN / "silentread", "record", path, "--port=COM4", "--library", libdsi]
    )
    while process.poll() is None and not (path.exists() and path.stat().st_size > 50_000):
        time.sleep(0.01)
    process.send_signal(how)
    assert process.wait(30) == status
    got = dsi24.read_csv(path)
    assert len(got.lost) > 300
    assert not got.lost.any()
    np.testing.assert_allclose(got.eeg, eeg[:, : len(got.lost)], atol=1e-9)
