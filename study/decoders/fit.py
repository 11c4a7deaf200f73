"""`silentread fit`: one function takes a job to its folder. Folds and seeds are lists of jobs.

A finished fit is reused, an unfinished one goes on, and another's is never overwritten.
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import eval as metrics
import silentread
from silentread import FOLDS, Array, Checkpoint, Config, Decoder, Run
from study import store
from study.data import splits
from study.data.folder import Study
from study.data.shown import Shown
from study.decoders import fast, linear, models, workers
from study.decoders.jobs import CODE, Job, as_list, later_words, make_job
from study.decoders.results import MODEL, RESULT, Result
from study.decoders.workers import Workers
from study.evidence import audit, predictions
from study.evidence.audit import Folds, Scores
from study.evidence.compare import compare
from study.evidence.predictions import PREDICTIONS, Predictions
from study.text import Refusal, naming

LINEAR_PREDICTIONS = f"linear/{PREDICTIONS}"
CHECKPOINT = "checkpoint.safetensors"


def fit(job: Job) -> Result:
    """Split the data, train the network and the linear decoder, score both, and save them."""
    start = time.perf_counter()
    study, split, config = job.load()
    with naming(job.data.place):
        in_train, in_val = splits.sides(study, split, config)
    train = job.embedder.with_targets(study.runs_with(in_train), config)
    val = job.embedder.with_targets(study.runs_with(in_val), config)
    baseline = _linear(job, study, split, in_train, in_val, config)

    model, epoch, history = _train(job, train, val, config)
    best = silentread.Evaluation(model, val, config, job.machine.dtype)
    trials = best.target, best.words, best.run, best.scale, config.seed, baseline.trials.group
    probes = metrics.probes(best.predict, *trials, best.position, best.leave_one_out())
    if job.keep_model:
        seen = study.seen(in_train, used=in_train | in_val)
        models.save_model(job.folder / MODEL, model, config, job.data.simulated, seen)

    _, state = models.load_checkpoint(job.folder / CHECKPOINT)
    model.load_state_dict(state.last)
    about = {name: getattr(baseline, name) for name in ("later_words", "simulated", "is_new")}
    last = network_predictions(model, val, baseline.shown, job, **about)
    network = replace(
        last,
        pred=best.pred.cpu().numpy(),
        target=best.target.cpu().numpy(),
        scale=best.scale,
    )
    scores, linear_scores = _score(job, [network], [baseline])

    used = np.isin(study.shown.run, study.shown.run[in_train | in_val])
    result = Result(
        scores=scores | probes,
        linear=linear_scores,
        config=config,
        simulated=job.data.simulated,
        held_out=split.held_out,
        presented=int(used.sum()),
        included=int((in_train | in_val).sum()),
        validation_read_training_text=split.shares_text,
        key=job.key,
        options=job.options,
        channels=study.spelled(config.channels),
        left_out=study.left_out,
        title=job.title,
        preset=job.preset,
        experiment=job.experiment,
        study=job.beside or job.data.key,
        code=CODE,
        precision=job.machine.dtype_name,
        device=str(job.machine),
        seconds=time.perf_counter() - start,
        finished=time.time(),
        kept_model=job.keep_model,
        epoch=epoch,
        train_trials=int(in_train.sum()),
        validation_runs=[run.name for run in val],
        history=history,
    )
    result.write(job.folder / RESULT)
    return result


def _train(job: Job, train: list[Run], val: list[Run], config: Config) -> silentread.Fit:
    """`silentread.fit`, with a progress bar and a checkpoint after each epoch."""
    path = job.folder / CHECKPOINT
    _, resume = store.if_whole(models.load_checkpoint, path) or (None, None)
    steps = silentread.steps_per_epoch(len(train), config)
    done = steps * (len(resume.history) - 1) if resume else 0
    key = job.key
    with tqdm(desc=job.title, total=steps * config.epochs, initial=done, leave=False) as bar:

        def on_epoch(state: Checkpoint) -> None:
            models.save_checkpoint(path, key, state)
            workers.tick()
            gain = state.history[-1]["within_run"]
            bar.set_postfix_str(f"within-run {gain:.1f} pp", refresh=False)

        return silentread.fit(
            train,
            val,
            config,
            partial(metrics.score_by_run, seed=config.seed),
            device=job.machine.device,
            dtype=job.machine.dtype,
            speed_up=fast.attach,
            resume=resume,
            on_epoch=on_epoch,
            on_step=bar.update,
        )


@torch.no_grad()
def network_predictions(
    model: Decoder, runs: list[Run], shown: Shown, job: Job, **about: Any
) -> Predictions:
    """`about` has the other fields of `Predictions`."""
    out = silentread.Evaluation(model, runs, job.config, job.machine.dtype)
    states = (torch.as_tensor(run.targets).float().to(out.device) for run in runs)
    pred = out.pred.cpu().numpy()
    return Predictions(
        shown=shown,
        pred=pred,
        target=out.target.cpu().numpy(),
        shown_target=torch.cat([model.embed_target(x).cpu() for x in states]).numpy(),
        scale=out.scale,
        last_pred=pred,
        last_scale=out.scale,
        masked_pred=out.leave_one_out().cpu().numpy() if job.config.transformer else None,
        **about,
    )


def _linear(
    job: Job, study: Study, split: splits.Split, in_train: Array, in_val: Array, config: Config
) -> Predictions:
    """Train the linear decoder, save it with any model, and predict the validation trials."""
    used = in_train | in_val
    targets, row = job.embedder.linear_targets(study.runs, config)
    x = linear.features(study.runs_with(used), config)
    trials = linear.Trials(x, targets, row[used], job.machine.device)
    fold = np.where(in_train, split.fold, 0)[used]
    decoder, _ = trials.train([trials.moments(fold == k) for k in np.unique(fold[fold > 0])])
    seen = study.seen(in_train, used=in_train)
    if job.keep_model:
        own = trials.unreduced(decoder), replace(config, transformer=False)
        models.save_model(job.folder / "linear" / MODEL, *own, job.data.simulated, seen)

    shown, rows = linear.with_embedding(study.shown, targets, row).marked(in_val)
    target = decoder.embed_target(trials.y).numpy()[row[rows]]
    return Predictions(
        shown=shown,
        pred=decoder.predict(trials.x[in_val[used]]).numpy(),
        target=target[shown.is_trial],
        shown_target=target,
        scale=metrics.CLIP_SCALE,
        later_words=later_words(study, config),
        simulated=job.data.simulated,
        is_new=study.is_new(seen, in_val),
    )


def _score(job: Job, network: Folds, baseline: Folds) -> tuple[Scores, Scores]:
    """Of the network and of the linear decoder. Their predictions are saved with any model."""
    if job.keep_model:
        predictions.save(job.folder / PREDICTIONS, network)
        predictions.save(job.folder / LINEAR_PREDICTIONS, baseline)
    seed = job.config.seed
    scores = audit.score(network, seed) | audit.by_frequency(network, seed)
    scores |= audit.prefixed("over_linear_", compare([network], [baseline])["difference"])
    return scores, audit.score(baseline, seed)


# Whose folder it is


def finished(job: Job) -> Result | None:
    """The job's result, if that is there and whole, with the files that were saved beside it."""
    result = store.if_whole(Result.read, job.folder / RESULT)
    if result is None or result.key != job.key:
        return None
    kept = (
        [PREDICTIONS, LINEAR_PREDICTIONS]
        if result.folds
        else [PREDICTIONS, LINEAR_PREDICTIONS, MODEL]
    )
    is_whole = all((job.folder / name).exists() for name in kept)
    return result if is_whole or not result.kept_model else None


def _claim(job: Job) -> None:
    """Refuse a folder that holds another fit, finished or not."""
    if job.experiment != "fit":  # its folder is named by its key
        return
    owner = None
    if (job.folder / RESULT).exists():
        with naming(f"choose another --out, or delete {job.folder}"):
            owner = Result.read(job.folder / RESULT).key
    elif unfinished := store.if_whole(models.load_checkpoint, job.folder / CHECKPOINT):
        owner, _ = unfinished
    elif any((job.folder / name).exists() for name in (MODEL, PREDICTIONS, LINEAR_PREDICTIONS)):
        owner = "unknown"
    if owner not in (None, job.key):
        raise Refusal(
            f"{job.folder} holds a fit with other data, settings or code, and fits are never "
            "overwritten; choose another --out, or delete it"
        )


def fit_once(job: Job) -> tuple[Result, bool]:
    """The job's result, and whether it is new."""
    with store.lock(job.folder / RESULT):
        _claim(job)
        earlier = finished(job)
        result = earlier or fit(job)
        (job.folder / CHECKPOINT).unlink(missing_ok=True)
    return result, earlier is None


# The command


def _folds(job: Job, study: Study, split: splits.Split) -> list[Job]:
    return [
        job.varied(replace(job.config, fold=k), folder=job.folder / f"fold-{k}", every_fold=False)
        for k in np.unique(split.fold[study.shown.is_trial]).tolist()
    ]


def _pool(job: Job) -> Result:
    """The scores of the folds' joined predictions, in which every trial is scored once."""
    study, split, _ = job.load()
    folds = _folds(job, study, split)
    own = [Result.read(fold.folder / RESULT) for fold in folds]
    network, baseline = (
        [p for fold in folds for p in predictions.load(fold.folder / name)]
        for name in (PREDICTIONS, LINEAR_PREDICTIONS)
    )
    with store.whole_folder(job.folder) as partial:
        scores, linear_scores = _score(replace(job, folder=partial), network, baseline)
        result = replace(
            own[0],
            scores=scores,
            linear=linear_scores,
            presented=len(study.shown.words),
            included=sum(len(p.pred) for p in network),
            key=job.key,
            title=f"{job.title}, {len(folds)} folds pooled",
            seconds=sum(fold.seconds for fold in own),
            finished=time.time(),
            folds=[fold.config.fold for fold in folds],
            epoch=None,
            train_trials=None,
            validation_runs=None,
            history=None,
        )
        result.write(partial / RESULT)
    return result


def command(
    data: str | Path, out: Path, jobs: int | None = None, seed: Any = None, **options: Any
) -> list[tuple[Result, bool, Path]]:
    """For each seed: the result of one fold or of all, whether it is new, and its folder."""
    every_fold = options.get("fold") == "all"
    if every_fold:
        del options["fold"]
    base = replace(make_job(data, **options), folder=out, every_fold=every_fold)

    def with_seed(seed: int, folder: Path) -> Job:
        return base.varied(replace(base.config, seed=seed), folder=folder)

    seeds = dict.fromkeys(as_list(seed) or [base.config.seed])
    has_several = len(seeds) > 1 or any(out.glob("seed-*"))
    by_seed = [with_seed(n, out / f"seed-{n}" if has_several else out) for n in seeds]
    for job in by_seed:
        _claim(job)
    for path in [*out.glob(RESULT), *out.glob(f"seed-*/{RESULT}")]:  # a folder holds one method
        _claim(with_seed(Result.read(path).config.seed, path.parent))

    is_new = [not finished(job) for job in by_seed]
    most_fits = len(seeds) * FOLDS if every_fold else len(seeds)
    with Workers(jobs, [base.config] * most_fits, base.machine) as pool:
        pool.filter(base)
        fits = by_seed
        if every_fold:
            study, split, _ = base.load()  # the same for every seed
            fits = [fold for job in by_seed for fold in _folds(job, study, split)]
        todo = [job for job in fits if not finished(job)]
        list(pool.each_fit(fit_once, todo) if len(fits) > 1 else map(fit_once, todo))

    found = []
    for job, new in zip(by_seed, is_new, strict=True):
        with store.lock(job.folder / RESULT):
            found.append((finished(job) or _pool(job), new, job.folder))
    return found
