"""Writers of the files that labs have. O1 blips at each true onset, so a misplaced word shows."""

import h5py
import mne
import numpy as np
import pybv
import scipy.io

import dsi24
import study
from study.tests.helpers import PASSAGES

RATE = 200
NAMES = list(dsi24.CHANNELS)
PLAIN_WORDS = [word for word in PASSAGES[0] if word.isalpha() and len(word) < 10]


def text(count, start=0):
    return PLAIN_WORDS[start : start + count]


def rhythm(count, step_s=0.7, jitter_s=0.3, seed=0):
    """Onsets in seconds, each on a sample."""
    steps_s = step_s + np.random.default_rng(seed).uniform(0, jitter_s, count)
    return np.round(RATE * (2 + steps_s.cumsum())) / RATE


def samples(time_s, rate=RATE):
    return np.round(np.asarray(time_s) * rate).astype(int)


def brain(onset_s, names=NAMES, rate=RATE, seed=0):
    """(channels, samples) µV, in whole seconds."""
    length = rate * int(onset_s[-1] + 4)
    eeg = np.random.default_rng(seed).normal(0, 2, (len(names), length))
    if "O1" in names:
        for onset in samples(onset_s, rate):
            eeg[names.index("O1"), onset : onset + rate // 50] += 70
    return eeg


def pulses(length, onset_s, code=1, width=5, rate=RATE):
    line = np.zeros(length)
    for onset, own in zip(*np.broadcast_arrays(samples(onset_s, rate), code), strict=True):
        line[onset : onset + width] = own
    return line


def notes(onset_s, description, duration_s=0.0):
    return mne.Annotations(onset_s, duration_s, description)


def write_table(path, columns, separator="\t", above=""):
    rows = [columns, *zip(*columns.values(), strict=True)]
    lines = [separator.join(str(cell) for cell in row) for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(above + "\n".join(lines) + "\n", "utf-8")
    return path


def write_words(path, count, **columns):
    return write_table(path, {"word": text(count), **columns})


def raw_array(eeg, names=NAMES, lines=None, annotations=None, types="eeg", bads=(), first_samp=0):
    """`lines` maps a stim channel's name to its levels."""
    lines = lines or {}
    types = [types] * len(names) if isinstance(types, str) else types
    info = mne.create_info([*names, *lines], RATE, [*types, *["stim"] * len(lines)])
    info["bads"] = list(bads)
    raw = mne.io.RawArray(np.vstack([eeg / 1e6, *lines.values()]), info, first_samp=first_samp)
    return raw.set_annotations(annotations)


def write_fif(path, eeg, *arguments, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    raw_array(eeg, *arguments, **options).save(path, overwrite=True)
    return path


def write_brainvision(path, eeg, markers=(), names=NAMES, unit="µV"):
    """`markers` are (seconds, "Type,Description"), with a duration in seconds if they have one."""
    pybv.write_brainvision(
        data=eeg / 1e6,
        sfreq=RATE,
        ch_names=names,
        fname_base=path.stem,
        folder_out=path.parent,
        unit=unit,
        overwrite=True,
    )
    with path.with_suffix(".vmrk").open("a", encoding="utf-8") as file:
        file.write("Mk1=New Segment,,1,1,0\n")
        for number, (time_s, label, *duration_s) in enumerate(sorted(markers), 2):
            size = max(1, samples(sum(duration_s)))
            file.write(f"Mk{number}={label},{samples(time_s) + 1},{size},0\n")
    return path


def write_edf(path, channels, annotations=None, record_starts_s=None):
    """EDF, or BDF by the suffix. `channels` maps labels to values, which are stored as integers.

    `annotations` are (seconds, text). With `record_starts_s` the file is EDF+D.
    """
    is_bdf = path.suffix == ".bdf"
    size = 3 if is_bdf else 2
    top = 2 ** (8 * size - 1)
    seconds = len(next(iter(channels.values()))) // RATE
    signals = [(label, "Boolean" if label == "Status" else "uV", RATE) for label in channels]
    kind = "24BIT" if is_bdf else ""
    if annotations is not None:
        signals.append((f"{path.suffix[1:].upper()} Annotations", "", 64))
        kind = path.suffix[1:].upper() + ("+C" if record_starts_s is None else "+D")

    count = len(signals)
    labels, units, lengths = zip(*signals, strict=True)
    head = f"{'X X X X':80}{'Startdate X X X X':80}02.03.2104.05.06{256 * (count + 1):<8}"
    head += f"{kind:44}{seconds:<8}{1:<8}{count:<4}"
    limits = [([limit] * count, 8) for limit in (-top, top - 1, -top, top - 1)]
    blank = [""] * count
    fields = [
        (labels, 16),
        (blank, 80),
        (units, 8),
        *limits,
        (blank, 80),
        (lengths, 8),
        (blank, 32),
    ]
    head += "".join(f"{value:<{width}}" for values, width in fields for value in values)

    with path.open("wb") as file:
        file.write((b"\xffBIOSEMI" if is_bdf else b"0       ") + head.encode())
        for second in range(seconds):
            for x in channels.values():
                for value in x[second * RATE : (second + 1) * RATE].round().astype(int).tolist():
                    file.write(value.to_bytes(size, "little", signed=True))
            if annotations is not None:
                start_s = second if record_starts_s is None else record_starts_s[second]
                entries = [(start_s, ""), *(a for a in annotations if 0 <= a[0] - start_s < 1)]
                listed = "".join(f"+{time_s:g}\x14{note}\x14\0" for time_s, note in entries)
                file.write(listed.encode().ljust(64 * size, b"\0"))
    return path


def by_name(eeg, names=NAMES):
    return dict(zip(names, eeg, strict=True))


def _eeglab_sizes(eeg, tmin=0.0):
    """`eeg` is (channels, samples[, trials]), as EEGLAB has it."""
    trials = eeg.shape[2] if eeg.ndim == 3 else 1
    xmax = tmin + (eeg.shape[1] - 1) / RATE
    return dict(srate=RATE, nbchan=len(eeg), pnts=eeg.shape[1], trials=trials, xmin=tmin, xmax=xmax)


def write_eeglab(path, eeg, events):
    """`events` are (seconds, type)."""
    event = [(kind, samples(time_s) + 1.0) for time_s, kind in sorted(events)]
    dataset = _eeglab_sizes(eeg) | dict(
        data=eeg,
        chanlocs=np.rec.fromarrays([NAMES], names="labels"),
        event=np.rec.fromrecords(event, names="type,latency"),
    )
    scipy.io.savemat(path, {"EEG": dataset}, appendmat=False)
    return path


def write_eeglab_epochs(path, epochs, kinds, tmin):
    """`epochs` are (trials, channels, samples), each with an event of its kind at time zero."""
    eeg = epochs.transpose(1, 2, 0)
    numbers = np.arange(len(kinds)) + 1.0
    latency = (numbers - 1) * eeg.shape[1] - tmin * RATE + 1
    dataset = _eeglab_sizes(eeg, tmin) | dict(
        data=eeg,
        chanlocs=np.rec.fromarrays([NAMES], names="labels"),
        event=np.rec.fromarrays([kinds, latency, numbers], names="type,latency,epoch"),
        epoch=np.rec.fromarrays(
            [numbers, kinds, 0 * numbers], names="event,eventtype,eventlatency"
        ),
    )
    scipy.io.savemat(path, {"EEG": dataset}, appendmat=False)
    return path


def write_eeglab_hdf5(path, eeg, events):
    """MATLAB's v7.3 format, in which EEGLAB saves large data sets."""

    def put(group, name, value):
        is_text = isinstance(value, str)
        array = np.array([ord(c) for c in value], "u2") if is_text else np.asarray(value, float)
        stored = group.create_dataset(name, data=np.atleast_2d(array).T)
        stored.attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")
        return stored

    def put_records(group, name, fields):
        records = group.create_group(name)
        records.attrs["MATLAB_class"] = np.bytes_("struct")
        for field, values in fields.items():
            cells = [[put(hidden, f"{name}{field}{i}", x).ref] for i, x in enumerate(values)]
            records.create_dataset(field, data=cells, dtype=h5py.ref_dtype)

    time_s, kinds = zip(*sorted(events), strict=True)
    with h5py.File(path, "w", userblock_size=512) as file:
        hidden = file.create_group("#refs#")
        dataset = file.create_group("EEG")
        dataset.attrs["MATLAB_class"] = np.bytes_("struct")
        for name, value in (_eeglab_sizes(eeg) | {"data": eeg}).items():
            put(dataset, name, value)
        put_records(dataset, "chanlocs", {"labels": NAMES})
        put_records(dataset, "event", {"type": kinds, "latency": samples(time_s) + 1})
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def load(place, **options):
    folder = place if place.is_dir() else place.parent
    return study.load(place, cache=folder / ".cache", **options)


def onsets_of(place, **options):
    """The sample of each trial that is kept, in a place that has one run."""
    (run,) = load(place, **options)
    return run.onsets[run.included].tolist()


def on_blips(run):
    """Whether each trial that is kept starts where O1 blips."""
    o1 = run.eeg[list(run.channels).index("O1")]
    return all(o1[onset : onset + 4].max() > 30 for onset in run.onsets[run.included])
