"""Which words validate in which fold."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eval as metrics
import silentread
from silentread import Config, Run
from study.data import splits
from study.data.folder import Study
from study.data.shown import Shown
from study.tests.helpers import PASSAGES
from study.tests.test_analyse import SENTENCES


def study_of(texts, group=None, **columns):
    """A run for each text. Each column has a row for each word of all the texts."""
    run = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    runs = [Run(np.zeros((19, 9)), np.arange(len(text)), text) for text in texts]
    if group is not None:
        runs = [replace(own, group=str(name)) for own, name in zip(runs, group, strict=True)]
        columns["group"] = metrics.codes(group)[run]
    return Study(runs, Shown.of(np.concatenate(texts), run, **columns))


def reading(orders):
    """Each person's text, and each word's sentence."""
    texts = [[word for k in order for word in SENTENCES[k]] for order in orders]
    return texts, np.array([k for order in orders for k in order for _ in SENTENCES[k]])


def folds_of_each(label, fold):
    return {len(set(fold[label == own])) for own in set(label)}


@given(st.integers(1, 5), st.sampled_from([0.3, 1.0]))
def test_whole_runs_are_held_out_as_in_the_method_file(fold, fraction):
    study = study_of([text[:40] for text in PASSAGES[:20]])
    config = Config(fold=fold, train_fraction=fraction)
    sides = splits.sides(study, splits.assign(study, config), config)
    got = [[run.words for run in study.runs_with(side)] for side in sides]
    assert got == [[run.words for run in side] for side in silentread.split(study.runs, config)]


def test_a_run_lost_to_rejection_does_not_move_the_split():
    texts = [text[:40] for text in PASSAGES[:20]]
    is_trial = np.arange(800) >= 40
    clean, noisy = study_of(texts), study_of(texts, is_trial=is_trial)
    before, after = (splits.sides(x, splits.assign(x, Config()), Config()) for x in (clean, noisy))
    np.testing.assert_array_equal(after, np.array(before) & is_trial)


@given(st.lists(st.permutations(range(40)), min_size=6, max_size=8), st.booleans())
def test_no_sentence_or_item_is_ever_in_two_folds(orders, items):
    texts, sentence = reading(orders)
    label = sentence // 2 if items else sentence
    split = splits.assign(study_of(texts, **{"item": label} if items else {}), Config())
    assert split.held_out == ("item" if items else "sentence")
    assert folds_of_each(label, split.fold) == {1}
    assert set(split.fold) == {1, 2, 3, 4, 5}


def test_pauses_end_sentences_that_have_no_full_stop():
    texts, sentence = reading(
        [np.random.default_rng(person).permutation(40) for person in range(3)]
    )
    onset = np.cumsum(np.where(np.diff(sentence, prepend=-1), 0.9, 0.3))
    study = study_of([[*map(metrics.core, text)] for text in texts], onset=onset)
    assert folds_of_each(sentence, splits.assign(study, Config()).fold) == {1}


def test_a_trial_number_given_as_the_item_is_refused():
    texts, sentence = reading(
        [np.random.default_rng(person).permutation(40) for person in range(8)]
    )
    trial = np.cumsum(np.diff(sentence, prepend=-1) != 0) % 40
    with pytest.raises(ValueError, match="labels the same text alike"):
        splits.assign(study_of(texts, item=trial), Config())


@pytest.mark.parametrize("change", [{"layer": 20}, {"transformer": True}])
def test_held_out_people_who_read_the_training_text_are_refused_a_memory(change):
    study = study_of([PASSAGES[0][:50]] * 5, group=range(5))
    config = Config(hold_out="group", **change)
    with pytest.raises(ValueError, match="memorise"):
        splits.sides(study, splits.assign(study, config), config)
