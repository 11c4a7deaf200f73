"""What a newcomer reads first: a half-page summary of a study, and the glossary."""

from __future__ import annotations

from collections import Counter

from study import text
from study.decoders.results import OVER_LINEAR
from study.evidence import describe
from study.report import claims, verdicts
from study.report.compare import Fits
from study.report.markup import Safe, joined, listed
from study.report.summary import SEEN_TEXT, SPLITS
from study.report.verdicts import Entry

THE_PAPER = (
    "Marquardt et al. (2026) recorded 49 hours of EEG from one person who read 240,000 words, one "
    "at a time. Their network put the right word among its top ten guesses about 7 percentage "
    "points (pp) more often than chance, even among the words of one passage. This within-run "
    "gain held for rare words too, and kept growing with more data."
)
SIMULATED = (
    "Simulated EEG, with known signals planted in it. The numbers test the pipeline, and say "
    "nothing about brains."
)
QUICK = (
    "The quick preset is far smaller than the paper's model and training, so what is not seen "
    "here may still hold at the paper's size."
)
THE_LADDER = (
    "A gain can come from things that only look like word decoding: slow drift, nearby words, or "
    "a word's length. Our ladder takes those away one by one, and its verdict names what is left."
)
OWN_DATA = "`silentread analyse DATA --out DIR` gives the verdict for a folder of your recordings."
GLOSSARY = """\
- **Run**: one passage, read without a break. A **trial** is one word's EEG. A **fit** is one \
trained network, and an **epoch** one pass over its training data.
- **Gain**: top-10 accuracy less chance, which is what the same guesses earn when shuffled. \
**Within-run** picks among one run's words, and **overall** among several runs'. \
**Context-tracking** is the part of the overall gain that knowing the passage earns, and \
**context-independent** the rest.
- **Rare, mid, frequent**: thirds of the distinct words. A window's **lock** ties it to the word's \
onset or offset, and **jitter** shifts it at random.
- **Cell**: one of the paper's four designs. **L0** predicts a language model's embedding of the \
word alone, and **L20** of the word in its context. **TF** adds a transformer over earlier trials. \
**Linear** is our regression, in place of the network.
- **Position probes** split a transformer's gain among the word's place in the run, earlier EEG \
and the trial's own. **Position-corrected** is the gain less the first. A **dispersion** above \
zero says that the position-only probe works.
- **d′**: how many standard deviations the true word's match stands above other words'. The \
**ladder** gives it again after regressing out time, neighbouring words, length and frequency. \
Such a rung is **shown** (it passes) if those before it are, and its interval lies above 5% of the \
previous rung's d′. No verdict rests on frequency.
- **Verdict**: `word` (more than length), `length` (only the word's length), `context` (only time \
and neighbours), `passage` (no rung, but a context-tracking gain) or `nothing`.
- **[a, b]** is a 95% interval, without the variation between training seeds. **±** is the SD over \
fits."""


def _what_was_run(study: Fits, safe: Safe) -> str:
    first = study[0]
    most_words = max(fit.presented for fit in study)
    return joined(
        SIMULATED if first.simulated else "Recorded EEG.",
        f"{text.count(len(study), 'fit')} of {text.count(first.config.epochs, 'epoch')} under the "
        f"{first.preset} preset, on up to {most_words:,} words, with targets from "
        f"{safe(first.config.llm)}.",
        f"A fit pools {len(first.folds)} folds." if first.folds else "",
        SPLITS.get(first.held_out, ""),
        SEEN_TEXT if any(fit.validation_read_training_text for fit in study) else "",
        QUICK if first.preset == "quick" else "",
    )


def _trails(network: Entry) -> bool:
    """Whether, paired trial by trial, every fit's d′ is below the linear decoder's."""
    keys = [f"{OVER_LINEAR}{key}_high" for key in ("dprime", "dprime_beyond_length")]
    return all(any(scores[key] < 0 for key in keys) for scores in network.scores)


def _result(network: Entry) -> str:
    where = "On the participant with word information" if network.participant else "Here"
    sentence = (
        f"{where}, the network ({network.decoder}) gains {network.value('within_run')} pp within "
        f"a run, and its verdict is: {network.verdict}."
    )
    if not network.has_ladder:
        return sentence
    linear = network._replace(is_linear=True)
    commonest, _ = Counter(network.verdicts).most_common(1)[0]
    return joined(
        sentence,
        describe.MEANINGS[commonest],
        f"A linear decoder's verdict is: {linear.verdict}.",
        "The network trails that decoder in d′." if _trails(network) else "",
    )


def _impostors(impostors: list[Entry], safe: Safe) -> str:
    sentences = ["These simulated participants carry no word identity."]
    for entry in impostors:
        (scores,) = entry.scores
        source = ""
        if scores["position_only_low"] > 0:
            position = text.number(scores["position_only"])
            source = f" (of which {position} is from the word's place in the run)"
        sentences.append(
            f'"{safe(entry.participant).capitalize()}" gains {text.number(scores["within_run"])} '
            f"pp{source}, and its verdict is: {entry.verdict}."
        )
    return joined(*sentences)


def _claim_counts(study: Fits) -> str:
    counts = Counter(claims.judge(claim, study).status for claim in claims.CLAIMS)
    parts = [f"{counts[status]} {status}" for status in ("seen", "not seen", "not run")]
    return f"Of {len(claims.CLAIMS)} from the paper: {listed(parts)}."


def summary(study: Fits, safe: Safe) -> dict[str, str]:
    """Short paragraphs, by the words that lead them."""
    paragraphs = {"What was run": _what_was_run(study, safe)}
    if any(fit.has_ladder for fit in study):
        paragraphs["What we add"] = THE_LADDER
    networks = verdicts.networks(study)
    if networks:
        paragraphs["Result"] = _result(networks[0])
    impostors = verdicts.impostors(study)
    if impostors:
        paragraphs["Impostors"] = _impostors(impostors, safe)
    paragraphs["Claims"] = _claim_counts(study)
    if study[0].simulated:
        paragraphs["Your own data"] = OWN_DATA
    return paragraphs
