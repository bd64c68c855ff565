"""The figures by which a classifier is judged, against scikit-learn's and torch's."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright
from meshwright import InputError
from meshwright.data.classes import class_weights
from meshwright.models.media.encoder import Encoded
from meshwright.models.media.judging import Judgement, average_precision, scored
from meshwright.nn.losses import classifier_losses
from meshwright.training.figures import confusion
from tests.support import vits
from tests.support.references import require

CLASSES = list("abcde")


def judged(logits, labels):
    items = [SimpleNamespace(name=f"/data/{row}.png") for row in range(len(labels))]
    return Judgement(items, labels, CLASSES, Encoded(scored(logits, labels), {})).fields()


@given(st.integers(0, 1000), st.booleans())
def test_each_classes_figures(seed, multi_label):
    metrics = require("sklearn.metrics")
    random = np.random.default_rng(seed)
    logits = random.normal(size=(12, 5)).astype(np.float32)
    labels = random.random((12, 5)) < 0.4 if multi_label else random.integers(0, 5, 12, np.int32)
    guesses = logits > 0 if multi_label else logits.argmax(1)
    fields = judged(logits, labels)
    expected = metrics.precision_recall_fscore_support(labels, guesses, labels=range(5), zero_division=np.nan)
    for name, *figures in zip(CLASSES, *expected, strict=True):
        found = fields["classes"].get(name, dict.fromkeys(("precision", "recall", "f1")) | {"examples": 0})
        np.testing.assert_allclose(
            np.array([found[key] for key in ("precision", "recall", "f1", "examples")], float), figures
        )
    if not multi_label:
        counts = [[fields["confusion"].get(label, {}).get(guess, 0) for guess in CLASSES] for label in CLASSES]
        assert counts == metrics.confusion_matrix(labels, guesses, labels=range(5)).tolist()
        worst = np.argmin(vits.softmax(logits)[np.arange(12), labels] + (guesses == labels))
        assert fields["mistakes"][0]["file"] == f"/data/{worst}.png"


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1).filter(lambda rows: any(dict(rows).values())))
def test_average_precision_with_ties(rows):
    scores, present = map(np.array, zip(*rows, strict=True))
    assert average_precision(scores, present) == pytest.approx(
        require("sklearn.metrics").average_precision_score(present, scores)
    )


def test_the_reports_matrix_counts_every_example_however_many_classes_there_are():
    labels, guesses = np.random.default_rng(0).integers(0, 50, (2, 400))
    matrix = confusion(labels, guesses, list(map(str, range(50))))
    assert (np.sum(matrix.counts), matrix.names[-1]) == (400, "the other 20")
    assert sum(matrix.counts[0]) == (labels == int(matrix.names[0])).sum()


def test_class_weights_are_torchs():
    torch, utilities = require("torch"), require("sklearn.utils.class_weight")
    random = np.random.default_rng(0)
    logits = random.normal(size=(30, 5)).astype(np.float32)
    labels = np.array([0] * 20 + [1, 2, 3, 4, 4] * 2)
    weights = class_weights("balanced", labels, CLASSES)
    np.testing.assert_allclose(
        weights, utilities.compute_class_weight("balanced", classes=np.arange(5), y=labels), 1e-6
    )

    weights = class_weights({"B": 3}, labels, CLASSES)
    found = classifier_losses(jnp.array(logits), jnp.eye(5)[labels], False, 0.1, weights).mean()
    expected = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3, 1, 1, 1]), label_smoothing=0.1)
    assert float(found) == pytest.approx(float(expected(torch.tensor(logits), torch.tensor(labels))), 1e-5)

    present = random.random((30, 5)) < 0.3
    weights = class_weights("balanced", present, CLASSES)
    found = classifier_losses(jnp.array(logits), jnp.array(present, jnp.float32), True, 0, weights).mean()
    expected = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor((~present).sum(0) / present.sum(0)))
    assert float(found) == pytest.approx(float(expected(torch.tensor(logits), torch.tensor(present * 1.0))), 1e-5)
    with pytest.raises(InputError, match="class_weights has the label 'z'"):
        class_weights({"z": 2}, labels, CLASSES)


def test_a_model_without_a_head_is_judged_by_its_neighbours_or_by_the_labels_names(vit_folder, colours):
    files = sorted((colours / "val").rglob("*.png"))
    labels = np.repeat(np.arange(3), 5)
    vectors = vits.Theirs(vit_folder("dinov2")).outputs(files)["vectors"]
    vote = require("sklearn.neighbors").KNeighborsClassifier(
        14, weights=lambda gap: np.exp(-gap / 0.07), metric="cosine"
    )
    votes = vote.fit(vectors, labels).predict_proba(None)[np.arange(15), labels]
    found = meshwright.evaluate(vit_folder("dinov2"), colours, cpu_devices=1)
    assert (found.examples, found.loss) == (15, pytest.approx(-np.log(votes).mean(), abs=1e-4))

    logits = vits.Theirs(vit_folder("clip")).outputs(files, ["a blue wall", "a green wall", "a red wall"])["logits"]
    found = meshwright.evaluate(vit_folder("clip"), colours, template="a {} wall", cpu_devices=1)
    assert found.top1 == pytest.approx((logits.argmax(1) == labels).mean())
    assert found.loss == pytest.approx(-np.log(vits.softmax(logits)[np.arange(15), labels]).mean(), abs=1e-4)
