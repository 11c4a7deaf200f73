"""What to fit and where: data, settings, a device and a folder, from a preset and the options."""

import math
import os
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

import dsi24
import eval as metrics
import silentread
from silentread import Config
from study import store
from study.data import splits
from study.data.folder import Data, Study
from study.data.targets import Embedder, model_digest
from study.data.words import Reading
from study.decoders import machine, results
from study.decoders.machine import Machine
from study.evidence.predictions import MOST_LATER_WORDS
from study.text import Refusal, naming

# A name for all that decides a result
CODE = store.code_digest(*store.METHOD_FILES, "study/data", "study/evidence", "study/decoders")
FASTEST_WORD_S = 0.25  # assumed where the table does not tell when the next word came
PRESETS = {
    "paper": Config(),
    "quick": Config(
        llm="HuggingFaceTB/SmolLM2-135M",
        rate_hz=200.0,
        width=8,
        head=128,
        dim=64,
        transformer_layers=2,
        transformer_heads=4,
        batch_runs=2,
        lr=3e-3,
        epochs=12,
    ),
}


@dataclass(frozen=True)
class Job:
    data: Data
    config: Config
    preset: str
    machine: Machine
    options: dict[str, object] = field(default_factory=dict)  # as the user gave them
    folder: Path = Path()
    title: str = ""
    keep_model: bool = True
    every_fold: bool = False  # its folder pools the five folds
    experiment: str = "fit"  # as in `Result`
    beside: str | None = None  # for an impostor, the key of the data that it stands beside

    @property
    def key(self) -> str:
        """Changes with the data, the settings and the code that decides a result."""
        settings = asdict(replace(self.config, llm=model_digest(self.config.llm)))
        how = self.preset, self.machine.precision, self.experiment, self.beside, self.every_fold
        return store.digest(self.data.key, settings, how, CODE)

    @property
    def embedder(self) -> Embedder:
        exact = self.machine.precision == "float32"
        return Embedder(self.data.cache / "targets", self.machine.device, self.machine.dtype, exact)

    def varied(self, config: Config, **changes: Any) -> Job:
        """With other settings, and a title that names them."""
        return replace(self, config=config, title=results.title(config, self.config), **changes)

    def filed_in(self, out: Path) -> Job:
        """In a folder named by its key, so that other data or settings never find its result."""
        cell = f"L{self.config.layer}-TF" if self.config.transformer else f"L{self.config.layer}"
        return replace(self, folder=out / self.experiment / f"{cell}-{self.key}")

    def load(self) -> tuple[Study, splits.Split, Config]:
        """The study, its split, and the settings at the runs' rate: cut epochs keep their own."""
        study = self.data.study(self.config)
        with naming(self.data.place):
            split = splits.assign(study, self.config)
        return study, split, replace(self.config, rate_hz=study.runs[0].rate_hz or 0)


def later_words(study: Study, config: Config) -> int:
    """How many later words have appeared by the end of a window, in 99% of trials; at least 1."""
    counts = []
    for run, rows in zip(study.runs, metrics.rows_by_label(study.shown.run), strict=True):
        reach = silentread.window_starts(run, config) - run.onsets  # in samples
        onset_s = np.fmax.accumulate(np.nan_to_num(study.shown.onset[rows], nan=-1e12))
        ends_s = onset_s + (reach - 0.5) / config.rate_hz + config.window_s
        reached = np.searchsorted(onset_s, ends_s) - 1 - np.arange(len(rows))
        reached[np.isnan(study.shown.onset[rows])] = math.ceil(config.window_s / FASTEST_WORD_S) - 1
        counts.append(reached[run.included])
    return int(np.clip(np.quantile(np.concatenate(counts), 0.99), 1, MOST_LATER_WORDS))


def cache_folder(given: str | Path | None) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(given) if given else home / "silentread"


def setting(name: str, value: Any, data: Data, reference: str) -> Any:
    """An option as Config holds it, so that equal settings give equal keys."""
    if name in ("channels", "reference"):
        labels = value.split(",") if isinstance(value, str) else value
        sites = tuple(dsi24.site(label) for label in labels if label.strip())
        if name == "reference":
            return sites[0].lower() if sites in (("AUTO",), ("AVERAGE",)) else ",".join(sites)
        return data.scalp(reference) if sites == ("ALL",) else sites
    if name == "llm":  # a folder's full path, so that a saved fit finds it from anywhere
        return str(Path(value).resolve() if Path(value).is_dir() else value)
    if name == "fold" and value == "all":
        raise Refusal("only `fit` takes --fold all")
    if name == "isi_s":
        return None if value in (None, "both") else float(value)
    return float(value) if isinstance(getattr(Config, name), float) else value


def as_list(value: Any) -> list:
    """An option whose flag may be repeated."""
    if isinstance(value, list | tuple | range):
        return list(value)
    return [] if value is None else [value]


def make_data(
    place: str | Path, latency_given: bool, cache: str | Path | None = None, **options: Any
) -> Data:
    """A data folder, from the options for reading it."""
    defaults = asdict(Reading())
    for name, value in options.items():
        if name not in defaults:
            raise Refusal(f"there is no option {name}")
        if isinstance(defaults[name], tuple):
            options[name] = tuple(map(str, as_list(value)))
    return Data(Path(place), cache_folder(cache), Reading(**options), latency_given)


def make_job(
    place: str | Path,
    preset: str | None = None,
    device: str | None = None,
    precision: str = "auto",
    **options: Any,
) -> Job:
    """The preset, changed by the options, with the mains frequency that the data show."""
    stated = {name: x for name, x in options.items() if name != "cache"}
    given = {f.name: options.pop(f.name) for f in fields(Config) if f.name in options}
    data = make_data(place, "latency_s" in given, **options)
    preset = preset or ("quick" if data.simulated else "paper")
    if preset not in PRESETS:
        raise Refusal(f"preset is {preset!r}; choose {' or '.join(PRESETS)}")
    reference = setting("reference", given.get("reference", "auto"), data, "auto")
    settings = {name: setting(name, value, data, reference) for name, value in given.items()}
    config = replace(PRESETS[preset], **settings)
    if "mains_hz" not in settings:
        config = replace(config, mains_hz=data.mains_hz)
    title = str(results.cell_of(config))
    return Job(
        data, config, preset, machine.choose(device, precision), store.plain(stated), title=title
    )
