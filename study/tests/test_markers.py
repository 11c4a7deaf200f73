"""Words meet their own samples, or the run is refused."""

import mne
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsi24
from study import text as messages
from study.bench import beats
from study.data import markers, onsets, signals
from study.data.words import Words
from study.tests.labfiles import (
    NAMES,
    RATE,
    brain,
    load,
    notes,
    onsets_of,
    pulses,
    raw_array,
    rhythm,
    samples,
    text,
    write_brainvision,
    write_fif,
    write_table,
    write_words,
)
from test_silentread import noise, presentation, write

ONSET_S = rhythm(40)
EEG = brain(ONSET_S)
LENGTH = EEG.shape[1]
TRUTH = samples(ONSET_S).tolist()


def line_of(x):
    """The (sample, code) of each marker on a line."""
    found = markers.read_line("line", x, RATE).markers
    return list(zip(samples(found.time_s).tolist(), map(int, found.code), strict=True))


def found_by_mne(x, **options):
    found = mne.find_events(raw_array(EEG, lines={"STI 014": x}), shortest_event=1, **options)
    return [(sample, code) for sample, _, code in found.tolist()]


def recorded(folder, line=None, annotations=None, **lines):
    lines = lines if line is None else {"STI 014": line, **lines}
    return write_fif(folder / "a_raw.fif", EEG, lines=lines, annotations=annotations)


# Trigger lines

CODES = np.random.default_rng(0).permutation(255)[:40] + 1
LINES = {
    "pulses of one sample": pulses(LENGTH, ONSET_S, CODES, width=1),
    "long pulses": pulses(LENGTH, ONSET_S, CODES, width=60),
    "held codes": pulses(LENGTH, ONSET_S, CODES, width=LENGTH),
    "held odd codes": pulses(LENGTH, ONSET_S, 1 + 2 * (np.arange(40) % 3), width=LENGTH),
    "a fixation held until each word": np.where(
        pulses(LENGTH, ONSET_S) > 0, 3, pulses(LENGTH, ONSET_S - 0.3, 200, width=60)
    ),
    "short pulses among long ones": pulses(LENGTH, ONSET_S, 1, width=2)
    + pulses(LENGTH, ONSET_S + 0.2, 2, width=50),
}


@pytest.mark.parametrize("kind", LINES)
def test_onsets_and_codes_are_those_that_mne_finds(kind):
    assert line_of(LINES[kind]) == found_by_mne(LINES[kind], consecutive=True)


@pytest.mark.parametrize("code", [7, 3, 128])
def test_spikes_are_glitches_whatever_their_code(code):
    clean = pulses(LENGTH, ONSET_S, 7, width=20)
    spiked = np.where(pulses(LENGTH, ONSET_S[::9] + 0.3, width=1), code, clean)
    assert line_of(spiked) == found_by_mne(clean)


@pytest.mark.parametrize("code", [0, 5])
def test_a_glitch_inside_a_pulse_does_not_split_it(code):
    clean = pulses(LENGTH, ONSET_S, 7, width=20)
    broken = np.where(pulses(LENGTH, ONSET_S[::9] + 0.05, width=1), code, clean)
    assert line_of(broken) == found_by_mne(clean)


@pytest.mark.parametrize(
    "upper",
    [0xFF00, 256 * np.random.default_rng(0).integers(256, size=LENGTH)],
    ids=["high", "afloat"],
)
def test_unconnected_inputs_above_the_port_are_no_part_of_a_code(upper):
    line = pulses(LENGTH, ONSET_S, CODES)
    assert line_of(line + upper) == found_by_mne(line)


@pytest.mark.parametrize("height, spread", [(3.3, 0.1), (0.2, 0.003), (5000, 20)])
def test_an_analogue_line_is_high_or_low(height, spread):
    wobble = np.random.default_rng(0).normal(0, spread, LENGTH)
    x = pulses(LENGTH, ONSET_S, height) + (wobble.round() if spread > 1 else wobble)
    assert line_of(x) == [(sample, 1) for sample in TRUTH]


FLOATING = {
    "noise": np.random.default_rng(0).normal(0, 40, LENGTH),
    "random bits": np.random.default_rng(0).integers(2, size=LENGTH),
    "random codes": np.random.default_rng(0).integers(256, size=LENGTH),
    "hum": np.arange(LENGTH) // 2 % 2,
    "stuck": np.full(LENGTH, 255),
    "empty": np.zeros(LENGTH),
}


@pytest.mark.parametrize("kind", FLOATING)
def test_a_floating_input_does_not_hide_the_annotations(tmp_path, kind):
    recorded(tmp_path, FLOATING[kind], notes(ONSET_S, "word"))
    write_words(tmp_path / "a.tsv", 40)
    assert onsets_of(tmp_path) == TRUTH


def test_the_annotations_can_be_named_beside_an_input_that_flickers(tmp_path):
    flickers_s = np.random.default_rng(1).uniform(0, 35, 70)
    recorded(tmp_path, pulses(LENGTH, flickers_s, 8), notes(ONSET_S, "word"))
    write_words(tmp_path / "a.tsv", 40, shown_at=ONSET_S + 9)
    assert onsets_of(tmp_path, event="word") == TRUTH


def inverted(start, end):
    """A line that rests at 1, between the samples at which the port is opened and closed."""
    line = 1 - pulses(LENGTH, ONSET_S)
    line[:start] = 0
    line[end:] = 0
    return line


@pytest.mark.parametrize("start, end", [(0, LENGTH), (0, -50), (50, LENGTH), (50, -50)])
def test_a_line_that_rests_high_needs_its_edge_named(tmp_path, start, end):
    recorded(tmp_path, inverted(start, end))
    write_words(tmp_path / "a.tsv", 40, shown_at=ONSET_S + 9)
    with pytest.raises(ValueError, match="rests high.*--event"):
        load(tmp_path)
    assert onsets_of(tmp_path, event="0") == TRUTH


def test_a_photodiode_that_is_high_while_a_word_is_shown_gives_its_rising_edges(tmp_path):
    recorded(tmp_path, pulses(LENGTH, ONSET_S, width=120))
    write_words(tmp_path / "a.tsv", 40)
    assert onsets_of(tmp_path) == TRUTH


def test_one_of_two_lines_is_picked_by_its_name(tmp_path):
    recorded(tmp_path, port=pulses(LENGTH, ONSET_S - 0.06), diode=pulses(LENGTH, ONSET_S))
    write_words(tmp_path / "a.tsv", 40, shown_at=ONSET_S + 9)
    with pytest.raises(ValueError, match='"PORT/1" × 40, "DIODE/1" × 40'):
        load(tmp_path)
    assert onsets_of(tmp_path, event="diode/1") == TRUTH


def test_the_lines_of_single_bits_yield_to_their_sum(tmp_path):
    word = pulses(LENGTH, ONSET_S)
    fixation = pulses(LENGTH, ONSET_S - 0.3)
    bits = {"STI 001": 5 * (word + fixation), "STI 003": 5 * word}
    recorded(tmp_path, 5 * word + fixation, **bits)
    write_words(tmp_path / "a.tsv", 40)
    assert onsets_of(tmp_path, event="5") == TRUTH


def test_an_event_that_is_both_a_pulse_and_an_annotation_counts_once(tmp_path):
    recorded(tmp_path, pulses(LENGTH, ONSET_S), notes(ONSET_S, "word"))
    write_words(tmp_path / "a.tsv", 40)
    assert onsets_of(tmp_path) == TRUTH


# Codes


def with_fixations(folder, **columns):
    marks = [(at, "Stimulus,S 12") for at in ONSET_S] + [
        (at - 0.3, "Stimulus,S  2") for at in ONSET_S
    ]
    write_brainvision(folder / "a.vhdr", EEG, marks)
    write_words(folder / "a.tsv", 40, **columns)


@pytest.mark.parametrize("columns", [{}, {"shown_at": ONSET_S + 9}], ids=["words", "times"])
def test_a_marker_before_every_word_is_refused_with_the_codes(tmp_path, columns):
    with_fixations(tmp_path, **columns)
    with pytest.raises(ValueError, match='"Stimulus/S  2" × 40, "Stimulus/S 12" × 40.*--event'):
        load(tmp_path)


@pytest.mark.parametrize("event", ["Stimulus/S 12", "S 12", "s12", "12", 12])
def test_a_code_may_be_named_in_any_usual_way(tmp_path, event):
    with_fixations(tmp_path)
    assert onsets_of(tmp_path, event=event) == TRUTH


def test_a_code_that_no_marker_has_is_refused_with_those_there_are(tmp_path):
    with_fixations(tmp_path)
    with pytest.raises(ValueError, match="no marker has the code 1, .*S 12"):
        load(tmp_path, event="1")


def test_words_may_have_several_codes(tmp_path):
    line = pulses(LENGTH, ONSET_S, 10 + np.arange(40) % 2) + pulses(LENGTH, ONSET_S - 0.3, 1)
    recorded(tmp_path, line)
    write_words(tmp_path / "a.tsv", 40)
    assert onsets_of(tmp_path, event=[10, 11]) == TRUTH


def test_a_key_press_where_a_words_marker_is_missing_is_not_that_word(tmp_path):
    presses_s = np.r_[ONSET_S[3:40:6] + 0.4, ONSET_S[20] + 0.015]
    recorded(tmp_path, pulses(LENGTH, np.delete(ONSET_S, 20)) + pulses(LENGTH, presses_s, 64))
    write_words(tmp_path / "a.tsv", 40, shown_at=ONSET_S + 9)
    with pytest.raises(ValueError, match='"64" × 8.*--event'):
        load(tmp_path)
    assert onsets_of(tmp_path, event="1") == np.delete(TRUTH, 20).tolist()


@pytest.mark.parametrize("time", ["onset", "shown_at"])
@pytest.mark.parametrize(
    "codes", [1 + (np.arange(40) % 9 == 4), 1 + np.arange(40) % 5], ids=["2", "5"]
)
def test_with_times_the_words_may_have_several_codes_unnamed(tmp_path, time, codes):
    recorded(tmp_path, pulses(LENGTH, ONSET_S, codes) + pulses(LENGTH, ONSET_S[::9] - 0.3, 99))
    write_words(tmp_path / "a.tsv", 40, **{time: ONSET_S})
    assert onsets_of(tmp_path) == TRUTH


def test_markers_that_the_table_lists_as_other_events_leave_no_doubt(tmp_path):
    with_fixations(tmp_path)
    rows = sorted([*zip(ONSET_S, text(40), strict=True), *((at - 0.3, "n/a") for at in ONSET_S)])
    write_table(
        tmp_path / "a.tsv", dict(zip(("onset", "word"), zip(*rows, strict=True), strict=True))
    )
    assert onsets_of(tmp_path) == TRUTH


def test_where_other_codes_keep_the_words_beat_no_word_lands_wrong():
    outcomes = [beats.outcome(seed) for seed in range(150)]
    assert "wrong" not in outcomes
    assert outcomes.count("right") > 15


REGULAR_S = rhythm(40, jitter_s=0)


@pytest.mark.parametrize(
    "start_s, columns", [([], {}), ([0.5], {"shown_at": REGULAR_S})], ids=["words", "times"]
)
def test_an_end_marker_in_step_does_not_stand_in_for_a_missed_first_word(
    tmp_path, start_s, columns
):
    ends = pulses(LENGTH, [*start_s, REGULAR_S[-1] + 0.7], 99)
    recorded(tmp_path, pulses(LENGTH, REGULAR_S[1:]) + ends)
    write_words(tmp_path / "a.tsv", 40, **columns)
    with pytest.raises(ValueError, match='"99"'):
        load(tmp_path)


@pytest.mark.parametrize("columns", [{}, {"shown_at": REGULAR_S}], ids=["words", "times"])
def test_a_first_word_with_a_code_of_its_own_can_be_named(tmp_path, columns):
    recorded(tmp_path, pulses(LENGTH, REGULAR_S, [99] + [1] * 39))
    write_words(tmp_path / "a.tsv", 40, **columns)
    assert onsets_of(tmp_path, event=[1, 99]) == samples(REGULAR_S).tolist()


# Words from annotations

SPELLED = ["Bad", "news", "at", "the", "edge", "of", "badly", "drawn", "boundary", "bad"] * 4


def test_bare_annotations_are_words_even_bad_and_edge(tmp_path):
    recorded(tmp_path, annotations=notes(ONSET_S, SPELLED, 0.3))
    (run,) = load(tmp_path, word_prefix="")
    assert run.words == SPELLED
    assert run.onsets[run.included].tolist() == TRUTH


def test_bare_annotations_serve_as_the_markers_of_a_words_file(tmp_path):
    recorded(tmp_path, annotations=notes(ONSET_S, SPELLED))
    write(tmp_path / "a.txt", SPELLED)
    assert onsets_of(tmp_path, event="all") == TRUTH


@pytest.mark.parametrize("mark", ["BAD_blink", "BAD", "bad"])
def test_a_bad_stretch_among_bare_words_is_still_lost(tmp_path, mark):
    recorded(tmp_path, annotations=notes(ONSET_S, SPELLED) + notes([ONSET_S[5] + 0.1], mark, 0.3))
    (run,) = load(tmp_path, word_prefix="")
    assert np.flatnonzero(~run.included).tolist() == [5]


def test_a_prefix_finds_words_in_brainvision_comments(tmp_path):
    marks = [(at, f"Comment,w:{word}") for at, word in zip(ONSET_S, SPELLED, strict=True)]
    write_brainvision(tmp_path / "a.vhdr", EEG, [*marks, (1, "Stimulus,S  1")])
    (run,) = load(tmp_path, word_prefix="w:")
    assert run.words == SPELLED
    assert run.onsets[run.included].tolist() == TRUTH


def test_a_prefix_that_nothing_has_is_refused_with_the_annotations(tmp_path):
    recorded(tmp_path, annotations=notes(ONSET_S, "stim"))
    with pytest.raises(ValueError, match="starts with 'word/'.*\"stim\" × 40"):
        load(tmp_path, word_prefix="word/")


# With only the words

PAPER_S = presentation(300)
MISSED_S = np.delete(PAPER_S, 40)


@pytest.mark.parametrize(
    "pulse_s, cause",
    [
        (MISSED_S, "300 words and 299 trigger pulses.*missing near word 41"),
        (np.r_[PAPER_S, PAPER_S[150] + 0.2], "301 trigger pulses.*spurious near word 15[12]"),
        (np.r_[MISSED_S, PAPER_S[150] + 0.2], "would hide a missed one"),
        (np.r_[MISSED_S, PAPER_S[-1] + 9], "would hide a missed one"),
        (np.r_[MISSED_S, 0.1], "would hide a missed one"),
        (np.r_[MISSED_S, PAPER_S[0] - 0.55], "near word 42 .*out of step"),
        (np.r_[PAPER_S[:-1], PAPER_S[0] - 0.85], "near word 2 .*out of step"),
    ],
)
def test_with_only_words_a_missed_or_spare_pulse_is_refused_with_its_place(pulse_s, cause):
    with pytest.raises(ValueError, match=cause):
        onsets.by_count(np.sort(pulse_s), text(300))


@pytest.mark.parametrize("count", [101, 300])
def test_the_papers_breaks_are_no_fault(count):
    np.testing.assert_array_equal(onsets.by_count(PAPER_S[:count], text(count)), PAPER_S[:count])


SENTENCES = "She saw it was extraordinary and then left.".split() * 8
SENTENCES_S = np.cumsum([0.3 + 0.3 * (word in ("She", "and")) for word in SENTENCES])


@pytest.mark.parametrize("count", [16, 64])
def test_pauses_after_sentences_and_long_words_are_no_fault(count):
    found_s = onsets.by_count(SENTENCES_S[:count], SENTENCES[:count])
    np.testing.assert_array_equal(found_s, SENTENCES_S[:count])


def test_pauses_that_come_a_word_after_each_full_stop_show_a_shift():
    words = "She saw it and then left.".split() * 10
    onset_s = np.cumsum([0.3 + 1.2 * (word == "She") for word in words])
    with pytest.raises(ValueError, match="out of step"):
        onsets.by_count(np.r_[onset_s[0] - 0.3, onset_s[:-1]], words)


# With an onset column

LONG_S = rhythm(120)
STEADY_S = rhythm(120, jitter_s=0)
WORD = np.arange(120)


def placed(marks, words, event=()):
    """The onsets for `words`, in a recording with the `marks`, as {code: times}."""
    codes = [code for code, time_s in marks.items() for _ in time_s]
    annotations = markers.Markers.of(np.concatenate(list(marks.values())), codes)
    signal = signals.Signal(RATE, {}, [], np.zeros(130 * RATE, bool), annotations=annotations)
    return onsets.onsets_s(signal, words, event)


def with_onsets(onset_s):
    return Words(text(len(onset_s)), np.zeros(len(onset_s), bool), onset=onset_s)


CONTRADICTIONS = {
    "a shift": lambda t: t + 1.234,
    "a small shift": lambda t: t - 0.06,
    "a shift by one word": lambda t: t + 0.7,
    "a slow drift": lambda t: t * 1.0006,
    "a drift of 0.4%": lambda t: t * 1.004,
    "a wrong rate": lambda t: t * 500 / 512,
    "an early jump": lambda t: t + 0.33 * (WORD > 10),
    "a jump halfway": lambda t: t + 2.33 * (WORD > 60),
    "a late jump": lambda t: t + 0.2 * (WORD > 115),
    "a shift and a jump": lambda t: t + 0.15 + 0.2 * (WORD > 60),
}


@pytest.mark.parametrize("kind", CONTRADICTIONS)
@pytest.mark.parametrize("true_s", [LONG_S, STEADY_S], ids=["jittered", "regular"])
@pytest.mark.parametrize("others", [{}, {"press": LONG_S[::7] + 0.41}], ids=["alone", "presses"])
def test_onsets_that_contradict_the_markers_are_refused(kind, true_s, others):
    with pytest.raises(ValueError, match="--time-column onset.*--event none"):
        placed({"word": true_s, **others}, with_onsets(CONTRADICTIONS[kind](true_s)))


def sentences(seed=0):
    """Words at a steady 0.3 s, with a pause before each sentence. The fixations are on the beat."""
    rng = np.random.default_rng(seed)
    firsts = np.cumsum([0, *rng.integers(7, 13, 11)])
    steps_s = np.full(120, 0.3)
    steps_s[firsts[firsts < 120]] = rng.uniform(1.3, 1.8, sum(firsts < 120))
    word_s = 2 + steps_s.cumsum()
    return {"word": word_s, "fixation": word_s[steps_s > 1] - 0.6}


@pytest.mark.parametrize("words_off", [-3, -2, -1, 1, 2, 5])
@pytest.mark.parametrize("start", [0, 20, 80])
def test_onsets_that_slip_by_whole_words_in_steady_sentences_are_refused(words_off, start):
    marks = sentences()
    onset_s = marks["word"] + 0.3 * words_off * (WORD >= start)
    with pytest.raises(ValueError, match="--event"):
        placed(marks, with_onsets(np.sort(onset_s)))


def test_steady_sentences_with_missed_markers_keep_their_onsets():
    marks = sentences()
    onset_s = marks["word"]
    marks["word"] = onset_s[WORD % 13 > 0]
    np.testing.assert_array_equal(placed(marks, with_onsets(onset_s), ["word"]), onset_s)


def test_steady_sentences_are_matched_by_time_despite_their_fixations():
    marks = sentences()
    words = Words(text(120), np.zeros(120, bool), shown_at=marks["word"] + 70)
    np.testing.assert_array_equal(placed(marks, words), marks["word"])


def test_a_jump_shows_where_every_word_has_its_own_code():
    marks = {str(i): [at] for i, at in enumerate(LONG_S)}
    with pytest.raises(ValueError, match="--event"):
        placed(marks, with_onsets(LONG_S + 0.33 * (WORD > 70)))


def test_the_onsets_of_another_run_are_refused():
    with pytest.raises(ValueError, match="contradicts"):
        placed({"word": rhythm(120, 0.3, 1.1, seed=1)}, with_onsets(LONG_S))


REACTION_S = np.random.default_rng(0).normal(0.45, 0.1, 120)
BYSTANDERS = {  # the markers, and the --event that they need
    "a start and an end": (lambda t: {"start": [1], "end": [125]}, []),
    "the first word of each sentence": (lambda t: {"first": t[::8]}, []),
    "a fixation before each sentence": (lambda t: {"fixation": t[::8] - 0.3}, []),
    "a few late frames": (lambda t: {"word": t + 0.033 * (WORD % 15 == 7)}, []),
    "practice trials": (lambda t: {"word": np.r_[t[1:], t[-1] + 9 + np.arange(9)]}, []),
    "a key press after every word": (lambda t: {"press": t + REACTION_S}, ["none"]),
    "a cable that fell out": (lambda t: {"word": t[:30], "press": t + REACTION_S}, ["word"]),
    "fixations, with words missed": (
        lambda t: {"word": t[WORD % 9 > 0], "fixation": t - 0.3},
        ["word"],
    ),
}


@pytest.mark.parametrize("kind", BYSTANDERS)
@pytest.mark.parametrize("true_s", [LONG_S, STEADY_S], ids=["jittered", "regular"])
def test_right_onsets_stand_beside_other_markers(kind, true_s):
    marks, event = BYSTANDERS[kind]
    np.testing.assert_array_equal(placed(marks(true_s), with_onsets(true_s), event), true_s)


def test_onsets_must_fall_on_the_markers_that_are_named_as_words():
    marks = {"word": LONG_S, "fixation": LONG_S - 0.3}
    with pytest.raises(ValueError, match="contradicts"):
        placed(marks, with_onsets(LONG_S - 0.3), ["word"])


@pytest.mark.parametrize(
    "remedy, late_s", [({"time_column": "onset"}, 0), ({"event": "none"}, 0.1)], ids=str
)
def test_each_remedy_for_a_contradiction_works(tmp_path, remedy, late_s):
    recorded(tmp_path, pulses(LENGTH, ONSET_S))
    write_words(tmp_path / "a.tsv", 40, onset=ONSET_S + 0.1)
    assert onsets_of(tmp_path, **remedy) == samples(ONSET_S + late_s).tolist()


def test_onsets_count_from_the_first_sample_of_a_cropped_file(tmp_path):
    write_fif(tmp_path / "a_raw.fif", EEG, NAMES, None, notes(ONSET_S, "word"), first_samp=1234)
    write_words(tmp_path / "a.tsv", 40, onset=ONSET_S)
    assert onsets_of(tmp_path) == TRUTH


def test_onsets_in_milliseconds_are_named(tmp_path):
    recorded(tmp_path)
    write_words(tmp_path / "a.tsv", 40, onset=samples(ONSET_S, 1000))
    with pytest.raises(ValueError, match="milliseconds"):
        load(tmp_path)


# With the stimulus program's clock


def test_a_log_and_its_recording_label_every_remaining_word(tmp_path, libdsi, headset):
    onset_s = presentation(120)
    onsets = samples(onset_s, 600)
    length = onsets[-1] + 900
    trigger = pulses(length, [*np.delete(onset_s, 30), onset_s[70] + 0.25], width=15, rate=600)
    headset(noise(length), trigger=trigger, kept=np.arange(length) != onsets[90] + 100)
    with pytest.raises(ValueError, match="went down"):
        list(dsi24.record(tmp_path / "a.csv", "COM4", libdsi))
    write_words(tmp_path / "a.tsv", 120, shown_at=812 + onset_s * 1.0007)
    (run,) = load(tmp_path / "a.csv", rate_hz=600)
    assert np.flatnonzero(run.excluded).tolist() == [30, 90]  # no pulse; a lost sample
    np.testing.assert_array_equal(run.onsets[run.included], onsets[run.included])


@pytest.mark.parametrize(
    "heard_s, shown_at, first",
    [
        (ONSET_S[::2], ONSET_S, 2),
        (ONSET_S, np.r_[ONSET_S, 50 + ONSET_S[:8]], 41),
        (ONSET_S, [*ONSET_S[:30], *[""] * 10], 31),
    ],
    ids=["missed", "cut short", "not logged"],
)
def test_many_words_without_a_marker_get_a_warning(tmp_path, capsys, heard_s, shown_at, first):
    recorded(tmp_path, pulses(LENGTH, heard_s))
    write_table(tmp_path / "a.tsv", {"word": text(len(shown_at)), "shown_at": shown_at})
    load(tmp_path, event="1")
    assert f"have no marker, from word {first} on" in capsys.readouterr().err


# Any run at all


@st.composite
def runs(draw, clean):
    """A signal, its words, their true onsets, and an --event.

    Two faults are left out, because nothing in the files can show them: a spare marker with a
    word's code that takes a missed word's place, and one that continues the rhythm past one end
    while the other end is missed. With only words, "in place" and "in rhythm" are wide.
    """
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    rate = draw(st.sampled_from([200, 300, 512, 1000]))
    count = draw(st.integers(20, 150))
    step_s = draw(st.floats(0.3, 1.2))
    jitter_s = step_s * draw(st.sampled_from([0, 0, 0.03, 0.2, 0.6]))
    onset_s = 4 + np.cumsum(step_s + rng.uniform(0, jitter_s, count))
    width = draw(st.integers(1, rate // 20))
    has_times = draw(st.booleans())
    word_codes = rng.permutation(200)[: draw(st.sampled_from([1, 1, 2, 5]))] + 1
    marks = dict(zip(onset_s, rng.permutation(np.resize(word_codes, count)), strict=True))

    if not clean:
        place = st.integers(0, count - 1) | st.sampled_from([0, count - 1])
        missed = sorted(draw(st.sets(place, max_size=4)))
        spare_s = [*rng.uniform(0.1, onset_s[-1] + 3, draw(st.integers(0, 4)))]
        spare_s += draw(st.sets(st.sampled_from([onset_s[0] - step_s, onset_s[-1] + step_s])))
        reach_s = 2 * dsi24.TOLERANCE_S if has_times else step_s + jitter_s
        places_s = [*onset_s[missed]]
        if {0, count - 1} & set(missed):
            beyond_s = step_s * np.arange(1, 5)
            places_s += [*(onset_s[0] - beyond_s), *(onset_s[-1] + beyond_s)]
        for time_s in spare_s:
            could_pass = any(abs(time_s - place_s) < reach_s for place_s in places_s)
            marks[time_s] = 250 if could_pass or rng.random() < 0.5 else word_codes[0]
        lead_s = step_s * draw(st.floats(0.25, 0.75))
        every = draw(st.sampled_from([None, 1, 9]))  # a fixation before no, each or some words
        marks |= dict.fromkeys(onset_s[::every] - lead_s if every else [], 251)
        for word in missed:
            del marks[onset_s[word]]

    line = np.zeros(round((onset_s[-1] + 5) * rate))
    for time_s, code in sorted(marks.items()):
        start = round(time_s * rate)
        is_in_the_way = code > 200 or time_s not in onset_s
        if not (is_in_the_way and np.abs(onset_s - time_s).min() < 2 * width / rate + 0.03):
            line[start : start + width] = code
    signal = signals.Signal(rate, {}, [], np.zeros(len(line), bool)).with_line("trigger", line)

    drift = draw(st.floats(-dsi24.MAX_DRIFT, dsi24.MAX_DRIFT))
    log_error_s = draw(st.sampled_from([0, 0.002, 0.008]))
    shown_at = rng.uniform(-1e4, 1e4) + onset_s * (1 + drift)
    shown_at += rng.uniform(-log_error_s, log_error_s, count)
    words = Words(text(count), np.zeros(count, bool), shown_at=shown_at if has_times else None)
    event = [str(code) for code in word_codes] if draw(st.booleans()) else []
    return signal, words, samples(onset_s, rate), event


@settings(max_examples=150)
@given(runs(clean=False))
def test_a_word_is_on_its_own_sample_or_the_run_is_refused(run):
    signal, words, truth, event = run
    try:
        onset_s = onsets.onsets_s(signal, words, event)
    except ValueError as error:
        assert messages.is_refusal(error)
        return
    is_placed = ~np.isnan(onset_s)
    np.testing.assert_array_equal(samples(onset_s[is_placed], signal.rate), truth[is_placed])


@settings(max_examples=60)
@given(runs(clean=True))
def test_a_clean_run_is_never_refused(run):
    signal, words, truth, event = run
    if words.shown_at is None and len(set(signal.markers.code)) > 1:
        event = ["all"]
    onset_s = onsets.onsets_s(signal, words, event)
    np.testing.assert_allclose(onset_s * signal.rate, truth, atol=1e-6)
