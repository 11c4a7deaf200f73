"""`silentread record`, against the stand-in for libDSI."""

import signal
import subprocess
import time

import numpy as np
import pytest

import dsi24
from study.tests.helpers import BIN, run_cli
from test_silentread import noise, write


def test_record_refuses_and_leaves_no_file(tmp_path, libdsi, headset, capsys):
    headset(noise(100), mode="locked")
    old, new = write(tmp_path / "old.csv", ["precious"]), tmp_path / "new.csv"
    for path, flags, cause in [
        (old, [], "never overwritten"),
        (new, ["--rate", 600], "locked"),
        (new, ["--port", "COM9"], "Failed to open"),
        (new, ["--library", old], "not the vendor's"),
    ]:
        status, _, err = run_cli(
            capsys, "record", path, "--port", "COM4", "--library", libdsi, *flags
        )
        assert status == 1
        assert cause in err
    assert old.read_text() == "precious\n"
    assert not new.exists()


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
