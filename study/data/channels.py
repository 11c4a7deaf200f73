"""Which channels are scalp EEG, their reference, and the repair of those marked bad.

Names are as `dsi24.site` gives them. Eye channels follow the text, and a trigger's height can name
the word, so either would fake a result if it entered unnoticed.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

import dsi24
from silentread import Array
from study.text import Refusal, extra

TRIGGER = r"TRG.*|.*TRIG.*|STI[\s_]?\d*|STIM.*|STATUS|MARKERS?|MARK|MKR.*|EVENTS?|DIN\d*|TTL.*"
EYE = (
    r".*(EOG|EYE|GAZE|PUPIL|CANTH).*|[LR]OC\b.*|[LIS]O[12Z]?|[HV]E[OM].?|[LR][HV]E.*"
    r"|[HV]E[LRUD]?|[LR](HZ|LE)"
)
BODY = r".*(ECG|EKG|EMG|PPG|PLET|PULSE|HEART|RESP|GSR|EDA|TEMP|SPO2|CHIN).*|HR"
COMMON_MODE = r"CM[SF]?\b.*|DRL|GND|GROUND|V?REF.*|.* REFERENCE|COMMON.*"
SPARE = (
    r"X[1-3]\b.*|EX\d|[XYZ]_DIR|.*AUX.*|MIC(\W?\d*|RO.*)"
    r"|(EXG|EXT|BIP|ERG|ANA|MISC|DC|ACC|GYR|PHOT|DIODE|AUDIO|COUNT|SAMPLE|BATT|TIME).*"
)
NOT_SCALP = re.compile("|".join((TRIGGER, EYE, BODY, COMMON_MODE, SPARE)), re.I)
TEN_FIVE = re.compile(
    r"(N|FP|AFP|AF|AFF|F|FF[CT]|F[CT]|FCC|FTT|[CT]|CCP|TTP|[CT]P|[CT]PP|P|PPO|PO|POO|O|OI|I|CB|M)"
    r"(Z|\d\d?H?)",
    re.I,
)
NUMBERED = re.compile(r"[A-Z]{0,3}[ _]?\d+[A-Z]{0,2}", re.I)  # as in E17, B32 and 3LB
FEWEST_TEN_FIVE = 4  # such names, to take it that they are the montage
HEAD_RADIUS_M = 0.095
GEODESIC_EYES = {  # by a net's size: the electrodes beside and below the eyes
    32: range(29, 33),
    64: range(61, 65),
    128: range(125, 129),
    256: (226, 230, 234, 238, 241, 244, 248, 252),
}


def is_trigger(name: str) -> bool:
    return re.fullmatch(TRIGGER, name, re.I) is not None


def ear_clips(names: Collection[str]) -> list[str]:
    """BioSemi numbers its scalp electrodes A1, A2, A3, ..., and those are no ears."""
    return [] if "A3" in names else [name for name in dsi24.EARS if name in names]


def geodesic_eyes(names: Sequence[str]) -> list[str]:
    """A geodesic net names its electrodes E1, E2, ..., and its reference may come last."""
    numbers = [int(name[1:]) for name in names if re.fullmatch(r"E\d+", name)]
    if len(numbers) <= len(names) / 2:
        return []
    size = min((size for size in GEODESIC_EYES if size + 1 >= max(numbers)), default=0)
    return [f"E{number}" for number in GEODESIC_EYES.get(size, ())]


def scalp(names: Sequence[str]) -> list[str]:
    """Of the channels that a file types as EEG, those whose names do not say otherwise.

    In a montage that is named by the 10-5 system, and not numbered, any other name is some other
    input.
    """
    others = ear_clips(names) + geodesic_eyes(names)
    kept = [name for name in names if name not in others and not NOT_SCALP.fullmatch(name)]
    standard = [name for name in kept if TEN_FIVE.fullmatch(name)]
    numbered = [name for name in kept if NUMBERED.fullmatch(name) and name not in standard]
    is_enough = len(standard) >= FEWEST_TEN_FIVE or len(standard) > len(kept) / 2
    return standard if is_enough and len(standard) > len(numbered) else kept


def named_reference(reference: str) -> list[str]:
    """The channels in a --reference. There are none in auto and average."""
    if reference.strip().lower() in ("auto", "average"):
        return []
    return [dsi24.site(name) for name in reference.split(",") if name.strip()]


def reference_channels(
    reference: str, recorded: Collection[str], on_scalp: Sequence[str], bad: Collection[str]
) -> list[str]:
    """The channels whose mean is subtracted. With none, the signal stays as recorded."""
    names = named_reference(reference)
    if reference.strip().lower() == "average":
        names = list(on_scalp)
    elif not names and len(ear_clips(recorded)) == 2:
        names = list(dsi24.EARS)
    for name in names:
        if name not in recorded:
            raise Refusal(f"it has no channel {name}; choose another --reference")
    good = [name for name in names if name not in bad]
    if names and not good:
        raise Refusal(
            f"the reference, {' and '.join(names)}, is marked bad; choose another --reference, "
            "such as average"
        )
    return good


def reference_in_words(reference: str, names: Sequence[str]) -> str:
    if reference == "average":
        return "the average of the scalp"
    return " and ".join(names) or "the recording's own reference"


def _positions(names: Sequence[str], own: Mapping[str, Array]) -> Any:
    """An MNE montage: the file's own positions if it has most, or else the standard ones."""
    mne = extra("mne")
    known = {name: own[name] for name in names if name in own}
    if len(known) > len(names) / 2:
        radius = np.median([np.linalg.norm(place) for place in known.values()])
        scale = 1 if 0.5 < radius / HEAD_RADIUS_M < 2 else HEAD_RADIUS_M / radius  # to metres
        return mne.channels.make_dig_montage(
            {name: scale * place for name, place in known.items()}, coord_frame="head"
        )
    is_ten_five = sum(bool(TEN_FIVE.fullmatch(name)) for name in names) > len(names) / 2
    if not is_ten_five:  # names such as C1 and F2 are then only numbers in some other montage
        return mne.channels.make_dig_montage({})
    return mne.channels.make_standard_montage("colin27_1005")


def placed(names: Sequence[str], own: Mapping[str, Array]) -> Any:
    """MNE's info for those of the channels that have a position, or None if under four do."""
    mne = extra("mne")
    with mne.use_log_level("error"):
        montage = _positions(names, own)
        known = {name.upper() for name in montage.ch_names}
        names = [name for name in names if name.upper() in known]
        if len(names) < 4:
            return None
        return mne.create_info(names, 1.0, "eeg").set_montage(montage, match_case=False)


def interpolation(
    on_scalp: Sequence[str], bad: Collection[str], positions: Mapping[str, Array]
) -> dict[str, dict[str, float]]:
    """For each bad channel with a known position, the weights of the good ones that replace it.

    They are MNE's spherical splines. Those are linear, so an identity matrix gives the weights.
    """
    info = placed(on_scalp, positions)
    names = info.ch_names if info else []
    good = [name for name in names if name not in bad]
    if len(good) < 4 or len(good) == len(names):
        return {}
    info["bads"] = [name for name in names if name in bad]
    raw = extra("mne").io.RawArray(np.eye(len(names)), info, verbose="error")
    weights = raw.interpolate_bads(verbose="error").get_data()
    return {
        name: {other: float(weights[row, names.index(other)]) for other in good}
        for row, name in enumerate(names)
        if name in bad
    }
