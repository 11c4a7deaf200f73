"""One recording as a `Signal`, whatever its format. `formats` has the readers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

import dsi24
from silentread import Array
from study.data import channels
from study.data.markers import Line, Markers, read_line
from study.data.tables import Table
from study.text import Refusal


@dataclass(frozen=True, eq=False)
class Signal:
    """One file, unfiltered. Cut epochs lie end to end, each followed by one lost sample."""

    rate: float  # Hz
    sensors: dict[str, Array]  # (samples,) µV for each channel but the triggers, as recorded
    typed_eeg: list[str]  # the sensors that the file calls EEG, which may be all of them
    lost: Array  # (samples,) bool
    spelling: dict[str, str] = field(default_factory=dict)  # each channel's label in the file
    bad: frozenset[str] = frozenset()  # channels that are marked so
    positions: dict[str, Array] = field(default_factory=dict)
    annotations: Markers = field(default_factory=Markers)  # for cut epochs, each one's time zero
    lines: tuple[Line, ...] = ()
    breaks_s: tuple[float, ...] = ()  # where the recording was paused, cut or joined
    epoch_samples: int = 0  # from one cut epoch to the next; 0 if continuous
    table: Table | None = None  # of words, inside the file
    simulated: str | None = None
    is_dsi24: bool = False
    lags: bool = False  # DSI-Streamer has filtered it

    @property
    def scalp(self) -> list[str]:
        return channels.scalp(self.typed_eeg)

    @property
    def markers(self) -> Markers:
        return self.markers_on(self.lines)

    def markers_on(self, lines: Iterable[Line]) -> Markers:
        """With the annotations. Where several lines signal, a code starts with its line's name."""
        several = sum(len(line.markers) > 0 for line in self.lines) > 1
        found = self.annotations
        for line in lines:
            prefix = f"{line.name}/" if several else ""
            found += replace(line.markers, code=prefix + line.markers.code)
        return found

    @property
    def line_faults(self) -> list[str]:
        faults = []
        for line in self.lines:
            if line.floating:
                faults.append(f"the {line.name} line holds only noise")
            elif line.rests_high:
                faults.append(f"the {line.name} line rests high, so --event must name an edge")
            elif line.glitches:
                faults.append(f"{line.glitches} spikes on the {line.name} line count as glitches")
        return faults

    @property
    def length_s(self) -> float:
        return len(self.lost) / self.rate

    def with_line(self, name: str, x: Array) -> Signal:
        if x.shape != self.lost.shape:
            raise Refusal(f"{name} is {x.shape}, not {self.lost.shape}")
        if self.epoch_samples:
            return self
        return replace(self, lines=(*self.lines, read_line(name, x, self.rate)))

    def with_lost(self, bad: Markers, breaks_s: Sequence[float] | Array = ()) -> Signal:
        """With stretches lost, and a lost sample at each break, so that no window spans one."""
        lost = self.lost.copy()
        for start_s, duration_s in zip(bad.time_s, np.nan_to_num(bad.duration_s), strict=True):
            first = round(start_s * self.rate)
            end = max(first + 1, round((start_s + duration_s) * self.rate))
            lost[max(0, first) : max(0, end)] = True
        inside_s = [float(at) for at in breaks_s if 0 < round(at * self.rate) < len(lost)]
        lost[[round(at * self.rate) for at in inside_s]] = True
        sensors = {name: _bridged(x, lost) for name, x in self.sensors.items()}
        all_breaks_s = tuple(sorted({*self.breaks_s, *inside_s}))
        return replace(self, sensors=sensors, lost=lost, breaks_s=all_breaks_s)


def _bridged(x: Array, lost: Array) -> Array:
    """Where lost samples are NaN, a straight line instead, so that the rest can be filtered."""
    if np.isfinite(x[lost]).all():
        return x
    known = np.isfinite(x)
    if not known.any():
        return x
    line = np.interp(np.arange(len(x)), np.flatnonzero(known), x[known])
    return np.where(lost, line, x).astype(x.dtype)


def from_arrays(
    x: Array,
    rate: float,
    labels: Iterable[str],
    tmin: float | None = None,
    is_eeg: Sequence[bool] | None = None,
) -> Signal:
    """From µV as (channels, samples), or as (trials, channels, samples) from `tmin` on."""
    labels = [str(label).strip() for label in labels]
    names = [dsi24.site(label) for label in labels]
    if x.ndim not in (2, 3) or x.shape[-2] != len(names) or x.size <= len(names):
        raise Refusal(f"eeg is {x.shape}, not ([trials,] {len(names)} channels, samples)")
    if x.shape[-1] == 1:  # one amplitude for each word, which has no time
        rate = 1
        tmin = 0
    elif not 16 <= rate <= 50_000:
        raise Refusal(f"its rate is {rate:g}; give Hz, from 16 to 50,000")
    typed_eeg = [name for i, name in enumerate(names) if is_eeg is None or is_eeg[i]]
    for name in (*channels.scalp(typed_eeg), *dsi24.EARS):
        if names.count(name) > 1:
            raise Refusal(f"two channels are both {name}; rename one")

    x = x.astype(np.float32, copy=False)
    period = 0
    zeros = Markers()
    if x.ndim == 3:
        if tmin is None or not -x.shape[2] / rate < tmin < 1:
            raise Refusal(f"tmin is {tmin}; cut epochs need their start, in seconds from onset")
        period = x.shape[2] + 1
        zeros = Markers.of((np.arange(len(x)) * period - round(tmin * rate)) / rate, ["1"] * len(x))
        x = np.pad(x, ((0, 0), (0, 0), (0, 1))).transpose(1, 0, 2).reshape(len(names), -1)
    lost = np.zeros(x.shape[1], bool)
    if period:
        lost[period - 1 :: period] = True

    sensors = {
        name: row for name, row in zip(names, x, strict=True) if not channels.is_trigger(name)
    }
    against_pz = set(dsi24.CHANNELS + dsi24.EARS) - set(sensors) == {"Pz"}
    if against_pz:  # as the DSI-24 records: Pz is zero, and is left out
        sensors["Pz"] = np.zeros_like(x[0])
        typed_eeg.append("Pz")
    signal = Signal(
        rate=rate,
        sensors=sensors,
        typed_eeg=[name for name in typed_eeg if name in sensors],
        lost=lost,
        spelling=dict(zip(names, labels, strict=True)),
        annotations=zeros,
        epoch_samples=period,
        is_dsi24=against_pz or {"CM", "X1", "A1"} <= {name[:2] for name in names},
    )
    for name, row in zip(names, x, strict=True):
        if channels.is_trigger(name):
            signal = signal.with_line(name, row)
    return signal
