"""Each row of `retlab benchmark` at a tiny size. A ratio means something only if both sides agree. Nothing is timed."""

import re

import numpy as np
import pytest
import torch

import retlab
from retlab.benchmarks.commands import run_retlab
from retlab.benchmarks.inputs import SIZES, Sizes
from retlab.benchmarks.judge import Judge
from retlab.benchmarks.timing import relative_difference
from retlab.data.dataset import Dataset
from retlab.io.storage import Location
from support import PROJECT
from support.models import tiny_vit

TINY_MODEL = {
    "encoder": "timm:vit_tiny_patch16_224",
    "encoder_args": {"patch_size": 8, "embed_dim": 16, "depth": 4, "num_heads": 2},
    "image_size": 32,
    "decoder_depth": 1,
    "decoder_width": 16,
    "decoder_heads": 2,
    "critic_width": 16,
}
SAMPLES = PROJECT / "tests/samples/format-1"


@pytest.fixture(autouse=True)
def _tiny_sizes(tmp_path, monkeypatch):
    tiny_vit().save(Location.of(tmp_path / "tiny"))
    small = {"camera_files": 2, "draws": 100, "critic_batch": 60, "lesion_steps": 2, "scale": (60, 70, 80)}
    sizes = Sizes(8, 4, 4, str(tmp_path / "tiny"), **small)
    for device in SIZES:
        monkeypatch.setitem(SIZES, device, sizes)


def row(work):
    return retlab.benchmark("demo", SAMPLES / "dataset", 1, work=work, overrides={"model": TINY_MODEL})


@pytest.mark.parametrize(
    ("work", "tolerance"),
    [
        ("step", 1e-4),
        ("scores", 1e-4),
        ("bootstrap", 1e-6),
        ("critic", 1e-3),
        ("embed", 0.03),  # in bfloat16, where the CPU has it
        pytest.param("pretrain", 1e-4, marks=pytest.mark.exhaustive),
        pytest.param("vit-b", 1e-4, marks=pytest.mark.exhaustive),
    ],
)
def test_a_row_agrees_with_its_baseline(work, tolerance, capsys):
    assert row(work).difference < tolerance
    assert "the results differ by" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("work", "said"),
    [
        ("augment", "for kornia's AugmentationSequential"),
        ("stream", "Cores for each 1,000 images/s"),
        pytest.param("prepare", "prepare, 2 files", marks=pytest.mark.exhaustive),
        pytest.param("mae", "for transformers' ViTMAE", marks=pytest.mark.exhaustive),
        pytest.param("scale", "Seconds at 60, 70 and 80", marks=pytest.mark.exhaustive),
    ],
)
def test_a_row_with_nothing_to_compare_runs(work, said):
    assert said in str(row(work))


@pytest.mark.exhaustive
def test_the_default_fit_is_timed_with_the_commands_that_use_its_model(dataset):
    said = retlab.benchmark(data=dataset, work="fit")
    assert re.findall(r"(\w+), with the joined views, 48 photographs", said) == ["fit", "embed", "predict"]


def test_a_race_is_judged_on_training_patients_that_neither_side_learns_from(clinic):
    dataset = Dataset.open(Location.of(clinic))
    judge, rows = Judge(dataset, 39), {(row["shard"], row["row"]): row for row in dataset.manifest.to_pylist()}
    places = (zip(corpus.shard, corpus.row, strict=True) for corpus in (judge.scored, judge.others))
    scored, others = ([rows[place] for place in side] for side in places)
    assert (len(scored), len(others)) == (39, 40)  # the other eye of the last patient is on neither side
    assert {row["split"] for row in scored + others} == {"train"}
    assert {row["patient"] for row in scored}.isdisjoint(row["patient"] for row in others)
    with pytest.raises(retlab.UserError, match="10 photographs of each class"):
        Judge(dataset, 12)


def test_the_rows_for_a_gpu_are_rehearsed_on_the_cpu(monkeypatch):
    monkeypatch.setenv("RETLAB_REHEARSE_GPUS", "1")
    assert row("gpu").count("the results differ by") == 4


@pytest.mark.exhaustive
def test_the_filter_search_runs_beside_tunes_defaults():
    assert "for Tune's defaults" in str(retlab.benchmark(data=SAMPLES / "masked", steps=1, work="filter-search"))


@pytest.mark.parametrize("shape", [{}, {"reg_tokens": 2, "init_values": 0.5, "qk_norm": True}, {"global_pool": "avg"}])
def test_embedding_gives_timms_own_forward_pass(shape):
    encoder, pixels = tiny_vit(**shape), np.random.default_rng(0).integers(0, 256, (3, 48, 48, 3), np.uint8)
    expected = encoder.model(encoder.normalise(torch.tensor(pixels))).detach()
    np.testing.assert_allclose(encoder.embed_pixels(pixels), expected, atol=1e-5)


def test_the_difference_is_relative_to_the_baseline():
    assert relative_difference([3, 5], np.array([3, 4])) == pytest.approx(1 / 5)


def test_an_unknown_work_lists_the_known_ones():
    with pytest.raises(retlab.UserError, match=r"one of: step, .* scale"):
        retlab.benchmark(work="everything")


def test_a_timed_command_that_fails_gives_its_error(tmp_path):
    with pytest.raises(retlab.RetlabError, match="No such command"):
        run_retlab(tmp_path, "nothing")
