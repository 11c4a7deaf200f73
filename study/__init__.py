"""The method files, run as a study. These functions do what the commands of `silentread` do.

`options` are the command line's flags with underscores, such as channels="all" or epochs=4. Bad
input raises ValueError with the cause. The imports wait for the first call, since torch is slow.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from study import store  # it notes the source files as they are now.

if TYPE_CHECKING:
    from silentread import Run
    from study.decoders.decode import Decoded


def load(place: str | Path, preset: str = "quick", **options: Any) -> list[Run]:
    """A data folder or one recording as runs: filtered and after rejection, with no targets."""
    from study.decoders.jobs import make_job

    job = make_job(place, preset, **{"device": "cpu", **options})
    study = job.data.study(job.config)
    is_kept = [not part.why_left_out for part in study.parts for _ in part.runs]
    return [run for run, kept in zip(study.runs, is_kept, strict=True) if kept]


def sides(
    data: str | Path, preset: str | None = None, **options: Any
) -> tuple[list[Run], list[Run]]:
    """The training and the validation runs that `fit` would use, with their targets and people."""
    from study.data import splits
    from study.decoders.jobs import make_job

    job = make_job(data, preset, **options)
    study, split, config = job.load()
    train, val = map(study.runs_with, splits.sides(study, split, config))
    return job.embedder.with_targets(train, config), job.embedder.with_targets(val, config)


def fit(data: str | Path, out: str | Path, preset: str | None = None, **options: Any) -> Any:
    """Train and score a decoder in `out`. Returns what result.json holds, or a list for seeds."""
    from study.decoders.fit import command

    results = [fit.as_json() for fit, *_ in command(data, Path(out), preset=preset, **options)]
    return results if len(results) > 1 else results[0]


def predict(
    fit_folder: str | Path, recording: str | Path, words: str | Path | None = None, **options: Any
) -> Decoded:
    """A saved fit on a recording or a data folder: the ten best words for each word shown.

    The candidates are each run's own words, or those in the text file `words`.
    """
    from study.decoders import decode

    word_list = None if words is None else Path(words)
    return decode.decode(Path(fit_folder), Path(recording), word_list, **options)


def audit(
    pred: Any,
    target: Any,
    words: Any,
    run: Any,
    group: Any = None,
    scale: float | None = None,
    **more: Any,
) -> Any:
    """Score any decoder's predictions against the controls. Returns what `audit --json` prints.

    `more` may be any other array of predictions.npz, such as `previous` or `fold`.
    """
    from study.evidence import audit, predictions

    given = dict(pred=pred, target=target, words=words, run=run, group=group, scale=scale, **more)
    return store.plain(audit.audit(predictions.from_arrays(given)))


def analyse(data: str | Path, out: str | Path, **options: Any) -> Any:
    """Cross-validate the linear decoder, and report in `out`. Returns what analysis.json holds."""
    from study.decoders import crossval
    from study.report import answer

    analysis = crossval.analyse(data, Path(out), **options)
    answer.write(analysis, Path(out))
    return analysis.as_json()
