"""Words meet their samples."""

import numpy as np
import pytest

import dsi24
from silentread import Config
from study.data import markers, signals
from study.data.folder import Data
from study.data.words import Words
from test_silentread import noise, presentation, write


def test_with_only_words_a_wrong_count_is_refused_with_its_place():
    true_s, words = presentation(300), [f"w{k}x" for k in range(300)]
    missed, spurious = np.delete(true_s, 40), true_s[150] + 0.2
    for pulse_s, message in [
        (missed, "300 words and 299 trigger pulses.*missing near word 41"),
        (np.sort([*true_s, spurious]), "300 words and 301 trigger pulses.*near word 152"),
        (np.sort([*missed, spurious]), "would hide a missed one"),
        (np.r_[missed, true_s[-1] + 9], "would hide a missed one"),
        (np.r_[0.1, missed], "would hide a missed one"),
    ]:
        with pytest.raises(ValueError, match=message):
            markers.by_count(pulse_s, words)
    for count in (101, 300):  # the word after the hundredth follows a break
        np.testing.assert_array_equal(
            markers.by_count(true_s[:count], words[:count]), true_s[:count]
        )


def test_a_log_and_its_recording_label_every_remaining_word(tmp_path, libdsi, headset):
    onsets = np.round(600 * presentation(120)).astype(int)
    eeg, trigger = noise(onsets[-1] + 900), np.zeros(onsets[-1] + 900)
    for onset in [*np.delete(onsets, 30), onsets[70] + 150]:
        trigger[onset : onset + 15] = 1
    headset(eeg, trigger=trigger, kept=np.arange(len(trigger)) != onsets[90] + 100)
    with pytest.raises(ValueError, match="went down"):
        list(dsi24.record(tmp_path / "a.csv", "COM4", libdsi))
    write(
        tmp_path / "a.tsv",
        ["word\tshown_at", *(f"w{k}x\t{812 + on / 600 * 1.0007}" for k, on in enumerate(onsets))],
    )
    (run,) = Data(tmp_path / "a.csv", tmp_path / "cache").runs(Config())
    assert np.flatnonzero(run.excluded).tolist() == [30, 90]  # no pulse; a lost sample
    np.testing.assert_array_equal(run.onsets[run.included], onsets[run.included])


def test_trigger_lines_that_rest_above_zero_and_scalp_electrodes_named_like_ears():
    eeg, pulse = noise(3000, channels=3), (np.arange(3000) % 600 // 30 == 10).astype(int)
    signal = signals.from_arrays(eeg, 600, ["A1", "A2", "A3"])
    np.testing.assert_allclose(list(signal.eeg.values()), eeg, atol=1e-5)
    words = Words(list("abcde"), np.zeros(5, bool))
    assert markers.onsets_s(signals.with_trigger(signal, 256 + pulse), words).tolist() == [
        0.5,
        1.5,
        2.5,
        3.5,
        4.5,
    ]
    with pytest.raises(ValueError, match="rests high"):
        markers.onsets_s(signals.with_trigger(signal, 1 - pulse), words)
