"""The whole job, with a tiny model, on synthetic images in IDRiD's and APTOS's layouts."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import retlab
from retlab.data.synthetic import synthetic_eye
from support import PROJECT
from support.figures import undrawn

HEADER = "Image name,Retinopathy grade,Risk of macular edema"
SETTINGS = {
    "model": {
        "encoder": "timm:vit_tiny_patch16_224",
        "pretrained": False,
        "encoder_args": {"patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 1},
        "image_size": 32,
        "decoder_depth": 1,
        "decoder_width": 16,
        "decoder_heads": 1,
        "critic_width": 8,
    },
    "optimizer.lr": 0.01,
    "train": {"steps": 3, "batch_size": 8},
    "study": {"arms": "mae,retmae", "seeds": 0, "draws": 200},
    "evaluate": {"report.draws": 100, "few_shot.seeds": 1, "probe.c_grid": 1},
}


def graded(folder, table, header, seeds):
    folder.mkdir(parents=True)
    for seed in seeds:
        synthetic_eye(seed, 64, lesions=4 * (seed % 3)).image.save(folder / f"IDRiD_{seed}.png")
    table.write_text("\n".join([header, *(f"IDRiD_{seed},{seed % 3},0" for seed in seeds)]))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    graded(folder / "idrid/train", folder / "idrid/Training Labels.csv", HEADER, range(45))
    graded(folder / "idrid/test", folder / "idrid/Testing Labels.csv", HEADER, range(100, 130))
    return folder


@pytest.fixture(scope="module")
def result(cluster, data, tmp_path_factory):
    with undrawn():
        return retlab.replicate(data, tmp_path_factory.mktemp("replication") / "out", overrides=SETTINGS)


def test_each_gain_is_scikit_learns_from_the_saved_predictions(result):
    def auroc(name):
        wanted = [("task", "=", "referable_dr"), ("protocol", "=", "probe")]
        table = pq.read_table(f"{result.out}/evaluations/{name}/predictions.parquet", filters=wanted)
        return roc_auc_score(*(table[column].to_pylist() for column in ("truth", "logits")))

    rows = {row["arm"]: row for row in result.study if (row["task"], row["budget"]) == ("referable_dr", "1")}
    assert rows["start"]["auroc"] == pytest.approx(auroc("start"))
    assert rows["retmae"]["gain"] == pytest.approx(auroc("retmae-0") - auroc("start"))
    assert rows["retmae"]["gain_low"] <= rows["retmae"]["gain"] <= rows["retmae"]["gain_high"]
    assert pq.read_metadata(f"{result.out}/runs/mae-0/photographs.parquet").num_rows == 36


def test_the_report_has_the_claims_and_says_what_the_tables_need(result):
    assert len(result.claims) == 4
    filled = {(row["encoder"], row["column"]): row["retlab"] for row in result.published if row["retlab"] is not None}
    assert len(filled) == 8  # table 12, which needs no data
    # The teacher sees 4 of 16 patches and [CLS]. Beside it, the filter blurs rows and columns with 9 taps, and with 1.
    teacher = 4 * 192 * 16 + 5 * 12 * 16**2 + 2 * 5**2 * 16
    assert filled["High-frequency component", "GFLOPs"] == pytest.approx(16 * (teacher + 2 * 32**2 * (9 + 1)) / 1e9)
    page = Path(result.out, "report.html").read_text()
    assert all(text in page for text in ("HighFreqMI helps", "– (0.941)", "give --encoder retfound", "10% of labels"))


def test_the_same_command_trains_nothing_again(result, data):
    weights = Path(result.out, "runs/mae-0/encoder/model.safetensors")
    written = weights.stat().st_mtime_ns
    assert retlab.replicate(data, result.out, overrides=SETTINGS) == result
    assert weights.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    "sample", sorted(PROJECT.glob("tests/samples/*/replication")), ids=lambda path: path.parent.name
)
def test_a_stored_replication_keeps_its_tables_and_a_newer_one_asks_for_an_upgrade(cluster, data, sample, tmp_path):
    """A sample is `result`'s two JSON files. Its other folders are ordinary jobs'."""
    out, earlier = shutil.copytree(sample, tmp_path / "out"), json.loads((sample / "summary.json").read_text())
    again = retlab.replicate(data, out, part="data")
    assert [again.study, again.claims, again.published] == [earlier[key] for key in ("study", "claims", "published")]
    (out / "retlab.json").write_text(json.dumps({"kind": "replication", "format_version": 99}))
    with pytest.raises(retlab.UserError, match="newer retlab"):
        retlab.replicate(data, out, part="data")


@pytest.mark.exhaustive
def test_a_corpus_fills_the_papers_own_rows(cluster, tmp_path):
    data = tmp_path / "data"
    graded(data / "idrid/train", data / "idrid/Training Labels.csv", HEADER, range(45))
    graded(data / "idrid/test", data / "idrid/Testing Labels.csv", HEADER, range(100, 124))
    graded(data / "aptos/train_images", data / "aptos/train.csv", "id_code,diagnosis,other", range(200, 224))
    graded(data / "pretraining", tmp_path / "unused.csv", HEADER, range(300, 316))
    teacher = {"loss.aux_encoder": "start", "evaluate.finetune.epochs": 1}
    result = retlab.replicate(data, tmp_path / "out", part="tables", overrides=SETTINGS | teacher)
    filled = [
        (row["encoder"], row["column"])
        for row in result.published
        if row["retlab"] is not None and "12" not in row["table"]
    ]
    rows = (
        "mae",
        "retmae",
        "mae-aux",
        "retmae-aux",
        "full",
        "random, many",
        "low-frequency",
        "random, few",
        "high-frequency",
    )
    assert set(filled) == {(row, column) for row in rows for column in ("IDRiD", "APTOS")}
    assert len(filled) == 2 * (4 + 1 + 4 + 5)  # tables 2, 3, 9 and 11
    assert (tmp_path / "out/tables/evaluations/mae-aux-0.1.idrid.aptos/results.csv").is_file()  # a part of table 13
