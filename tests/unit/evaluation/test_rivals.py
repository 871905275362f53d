"""The protocols that are compared with the probe, on made-up features."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from torch import nn

import retlab
from retlab.config.evaluation import EvaluateSettings
from retlab.config.loading import resolve
from retlab.data.tasks import Task
from retlab.encoders.text_towers import TunableText
from retlab.evaluation.cells import plan_cells, refuse_unsuited_encoders
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.protocols import find_protocols
from retlab.evaluation.protocols.knn import NO_VOTE
from retlab.evaluation.result_tables import result_tables
from retlab.evaluation.tokens import StoredTokens
from retlab.io.storage import Location
from retlab.stats.metrics import measure
from support.clip import small_clip
from support.evaluations import evaluated, plan_of, table

NAMES = ("normal", "glaucoma", "cataract")
ZERO_WEIGHTS = {
    "clip-adapter": "clip_weight",
    "tip-adapter": "tip_alpha",
    "tip-adapter-f": "tip_alpha",
    "fundus-adapter": "fundus_weight",
    "prompt-tuning": "prompt_steps",
}


def protocol(name, kind, **settings):
    task = Task("task", kind, (), classes={"binary": NAMES[:2], "regression": ()}.get(kind, NAMES))
    return find_protocols([name])[-1](task, "", resolve(EvaluateSettings, settings))


def targets_of(kind, classes):
    return {"binary": classes == 1, "multilabel": classes == range(3)}.get(kind, classes).astype(float)


@given(st.integers(0, 2**32 - 1), st.sampled_from(["binary", "multiclass", "multilabel", "regression"]))
def test_knn_matches_scikit_learn(seed, kind):
    random = np.random.default_rng(seed)
    known, asked = random.normal(3, 1, (60, 5)), random.normal(3, 1, (9, 5))
    train = Labelled(known, targets=targets_of(kind, np.arange(60)[:, None] % 3))
    found = protocol("knn", kind).fit(train, train)(Photographs(asked))
    model = KNeighborsClassifier if kind == "multiclass" else KNeighborsRegressor
    theirs = model(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    theirs.fit(known - known.mean(0), train.targets.squeeze())
    if kind == "multiclass":
        found, expected = softmax(found, 1) * (1 + 3 * NO_VOTE) - NO_VOTE, theirs.predict_proba(asked - known.mean(0))
    else:
        found = found if kind == "regression" else expit(found) * (1 + 2 * NO_VOTE) - NO_VOTE
        expected = theirs.predict(asked - known.mean(0)).reshape(9, -1)
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_knn_never_hears_the_same_patient_and_ranks_are_averaged_over_tasks():
    random = np.random.default_rng(0)
    twins, labels = random.normal(size=(150, 16)).repeat(2, 0), random.integers(2, size=(2, 150)).repeat(2, 1)
    data = table("data", {"a": labels[0].tolist(), "b": labels[1].tolist()}, patient=[str(i // 2) for i in range(300)])
    results = evaluated(plan_of([data]), {"twins": {"data": twins}, "told": {"data": 1.0 * labels.T}}, ["knn"])
    aurocs = [s.intervals["auroc"][0] for cell, s in results.scores.items() if cell[2:4] == ("twins", "knn")]
    assert max(aurocs) < 0.65  # the other eye, which is the same, would give 1
    ranks = {
        row["encoder"]: row["mean_rank"] for row in result_tables(results)["ranks.csv"] if row["protocol"] == "knn"
    }
    assert ranks == {"told": 1, "twins": 2}


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_attention_finds_one_token_that_the_mean_hides_and_holds_few_in_memory(tmp_path, monkeypatch, kind):
    random, truth = np.random.default_rng(0), 1.0 * (np.arange(800)[:, None] % 2)
    tokens = random.normal(size=(800, 16, 16, 8))
    tokens[np.arange(800), *random.integers(16, size=(2, 800)), 0] += 8 * truth[:, 0]
    stored = StoredTokens(Location.of(tmp_path), np.arange(800).astype("S"))
    for index, own in enumerate(tokens):
        stored.write(index, own)
    parts = [
        Labelled(stored[rows], targets=50 * truth[rows] if kind == "regression" else truth[rows])
        for rows in np.split(np.arange(800), [600, 640])
    ]
    held, read_all = [], StoredTokens.read_all
    monkeypatch.setattr(StoredTokens, "read_all", lambda some: held.append(len(some)) or read_all(some))
    predict = protocol("attentive", kind, **{"attentive.lr": 0.05}).fit(*parts[:2])
    assert max(held) <= 64
    assert (roc_auc_score if kind == "binary" else r2_score)(parts[2].targets, predict(parts[2])) > 0.9
    assert roc_auc_score(truth, tokens[..., 0].mean((1, 2))) < 0.75


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(128, 12), nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 12))

    def forward(self, ids):
        words = self.words(ids)
        return self.mix(words[:, -6:].sum(1) / 2 + words[:, :6].sum(1))


def reader():
    torch.manual_seed(0)
    tower = Words()
    text = TunableText.of(lambda sentence: torch.tensor([[0, *sentence.encode()]]), lambda: tower, 10)
    return retlab.Encoder("reader", nn.Flatten(), text=text)


def adapted(name, kind, encoder, width=12, **settings):
    """The logits of held-out photographs, and their targets."""
    random, classes = np.random.default_rng(0), np.arange(90)[:, None] % 3
    views = random.normal(size=(3, width))[classes] + random.normal(0, 0.3, (90, 5, width))
    chosen = protocol(name, kind, **{f"adapters.{key}": value for key, value in settings.items()})
    chosen.prepare(encoder)
    whole = Photographs(views if chosen.reads_quarters else views[:, 0])
    train, validation, test = (whole.labelled(r, targets_of(kind, classes)) for r in np.split(np.arange(90), [12, 30]))
    fitted = chosen.fit(train, validation)
    return {key: one(test) for key, one in fitted.items()} if name == "zero-shot" else fitted(test), test.targets


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
@pytest.mark.parametrize("name", ZERO_WEIGHTS)
def test_an_adapter_of_no_weight_is_zero_shot(name, kind):
    found = adapted(name, kind, reader(), steps=2, **{ZERO_WEIGHTS[name]: 0})[0]
    prompt = "a retinal fundus photograph of {}" if name == "prompt-tuning" else "ensemble"
    np.testing.assert_allclose(found, adapted("zero-shot", kind, reader())[0][prompt], atol=1e-4)


@pytest.mark.parametrize("name", ZERO_WEIGHTS)
def test_each_adapter_learns_what_zero_shot_does_not_know(name):
    logits, truth = adapted(name, "multiclass", reader(), steps=30, lr=0.05, clip_weight=0.8, prompt_lr=0.2)
    before = measure("multiclass", truth, adapted("zero-shot", "multiclass", reader())[0]["ensemble"])["auroc"]
    assert before < 0.7 < 0.9 < measure("multiclass", truth, logits)["auroc"]


def test_tip_adapter_follows_its_formula():
    tip, features = protocol("tip-adapter", "multiclass", adapters={"tip_alpha": 2, "tip_beta": 5}), np.eye(12)[:3]
    tip.prepare(reader())
    train = Labelled(features, targets=np.arange(3.0)[:, None])
    added = tip.fit(train, train)(train) - 10 * features @ tip.classes.numpy().T
    np.testing.assert_allclose(added, 2 * np.exp(-5 * (1 - np.eye(3))), atol=1e-5)


def test_prompt_tuning_changes_only_the_context_of_an_open_clip_model(tmp_path):
    small_clip(tmp_path)
    encoder, tuning = retlab.load_encoder(f"openclip@{tmp_path}"), protocol("prompt-tuning", "binary")
    before = encoder.text.embed(["glaucoma"])
    tuning.prepare(encoder)
    assert tuning.context == slice(1, 8)  # after the start token: a ret inal fund us photograph of
    untuned, tuned = (adapted("prompt-tuning", "binary", encoder, 24, prompt_steps=steps)[0] for steps in (0, 3))
    assert np.abs(tuned - untuned).max() > 1e-3
    np.testing.assert_allclose(encoder.text.embed(["glaucoma"]), before, atol=1e-6)


def test_what_does_not_suit_is_refused_with_what_does():
    blind, settings = retlab.Encoder("blind", nn.Conv2d(3, 1, 1)), EvaluateSettings()
    for name, message in (
        ("tip-adapter", "(?s)blind: it has no text.*suit: probe, few-shot, knn, finetune.\n.*text: .*siglip"),
        ("attentive", "blind: it has no patch tokens"),
        ("segment", "with segment.\nIt doesn't suit blind"),
    ):
        with pytest.raises(retlab.UserError, match=message):
            refuse_unsuited_encoders([blind], find_protocols([name]), settings)
    numbers = table("data", {"size": np.linspace(0, 1, 40).tolist()})
    with pytest.raises(retlab.UserError, match=r"(?s)with clip-adapter.*no classes.*suit: probe, few-shot, knn\.$"):
        plan_cells(plan_of([numbers]), {"reader": reader()}, find_protocols(["clip-adapter"]))
    with pytest.raises(retlab.UserError, match="need probabilities"):
        plan_of([numbers], **{"report.abstention": True})
