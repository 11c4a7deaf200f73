"""What to fit: a data folder, settings and a device, from a preset and the user's options."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import dsi24
from silentread import Config, Run
from study import store
from study.data import splits
from study.data.folder import Data
from study.data.reading import Reading
from study.data.targets import Embedder, model_digest
from study.decoders import devices, training
from study.decoders.devices import Machine
from study.decoders.results import Cell
from study.text import naming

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
    experiment: str = "fit"  # or "sweep1", "sweep2", "sweep3", "impostor"
    study: str | None = None  # for an impostor, the key of the data that it stands beside
    every_fold: bool = False  # the split must serve all five folds

    @property
    def key(self) -> str:
        """Changes with the data, the settings and the code that decides a result."""
        settings = asdict(replace(self.config, llm=model_digest(self.config.llm)))
        how = self.preset, self.machine.precision, self.experiment, self.study, self.every_fold
        return store.digest(self.data.key, settings, how, training.CODE)

    @property
    def title(self) -> str:
        return str(Cell.of(self.config))

    def folds(self, runs: list[Run]) -> splits.Folds:
        with naming(self.data.place):
            return splits.assign(runs, self.config, self.every_fold)

    def sides(self) -> training.Sides:
        """Training and validation runs, with targets. Bad data are refused before embedding."""
        config = self.config
        runs = self.data.runs(config)
        folds = self.folds(runs)
        with naming(self.data.place):
            train, val = splits.sides(runs, folds, config)
        embed = embedder(self.data, self.machine)
        both = embed.with_targets(train + val, config.llm, config.layer)
        linear = embed.with_linear_targets(train + val, runs, config)
        n = len(train)
        return training.Sides(both[:n], both[n:], linear[:n], linear[n:], runs, folds.held_out)


def embedder(data: Data, machine: Machine) -> Embedder:
    return Embedder(data.cache, machine.device, machine.dtype, machine.precision == "float32")


def cache_folder(given: str | Path | None) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(given) if given else home / "silentread"


def make_data(
    place: str | Path, latency_given: bool, cache: str | Path | None = None, **options: Any
) -> Data:
    """A data folder, from the options for reading it."""
    defaults = asdict(Reading())
    for name, value in options.items():
        if name not in defaults:
            raise ValueError(f"there is no option {name}")
        if isinstance(defaults[name], tuple):  # a flag that may be repeated
            values = value if isinstance(value, list | tuple) else [value]
            values = [] if value is None else values
            options[name] = tuple(map(str, values))
    return Data(Path(place), cache_folder(cache), Reading(**options), latency_given)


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
        raise ValueError("only `fit` takes --fold all")
    if name == "isi_s":
        return None if value in (None, "both") else float(value)
    return float(value) if isinstance(getattr(Config, name), float) else value


def make_job(
    place: str | Path,
    preset: str | None = None,
    device: str | None = None,
    precision: str = "auto",
    **options: Any,
) -> Job:
    """The preset, changed by the options, with the mains frequency that the data show."""
    given = {f.name: options.pop(f.name) for f in fields(Config) if f.name in options}
    data = make_data(place, "latency_s" in given, **options)
    machine = devices.choose(device, precision)
    preset = preset or ("quick" if data.simulated else "paper")
    if preset not in PRESETS:
        raise ValueError(f"preset is {preset!r}; choose {' or '.join(PRESETS)}")
    reference = setting("reference", given.get("reference", "auto"), data, "auto")
    settings = {name: setting(name, value, data, reference) for name, value in given.items()}
    config = replace(PRESETS[preset], **settings)
    if "mains_hz" not in settings:
        config = replace(config, mains_hz=data.mains_hz)
    return Job(data, config, preset, machine)
