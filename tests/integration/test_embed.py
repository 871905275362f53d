import numpy as np
import pyarrow.parquet as pq
import pytest

import retlab
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.encoders.precision import DTYPES
from retlab.io.storage import Location
from retlab.workflows import feature_precision, features
from support.models import tiny_vit


def test_an_embed_that_is_cut_off_goes_on_from_what_it_cached(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("RETLAB_HOME", str(tmp_path))
    monkeypatch.setattr("retlab.cluster.on_device.ROWS_PER_BLOCK", {"cpu": 8})
    monkeypatch.setattr(features, "ROWS_PER_CACHE_FILE", 16)
    encoder, embed, blocks = tiny_vit(), features._embed, []

    def cut_off_in_the_fourth_block(*arguments):
        blocks.append(arguments)
        if len(blocks) == 4:
            raise SystemExit
        return embed(*arguments)

    monkeypatch.setattr(features, "_embed", cut_off_in_the_fourth_block)
    options = {"overrides": {"features": {"precision": "float32", "device": "cpu"}}}
    with pytest.raises(SystemExit):
        retlab.embed(encoder, dataset, tmp_path / "features.parquet", **options)
    assert not (tmp_path / "features.parquet").exists()
    retlab.embed(encoder, dataset, tmp_path / "features.parquet", **options)
    assert len(blocks) == 4 + 4  # of six

    monkeypatch.setenv("RETLAB_HOME", str(tmp_path / "other"))
    retlab.embed(encoder, dataset, tmp_path / "whole.parquet", **options)
    resumed, whole = (pq.read_table(tmp_path / f"{name}.parquet")["features"] for name in ("features", "whole"))
    np.testing.assert_allclose(resumed.to_pylist(), whole.to_pylist(), atol=1e-5)


def test_cached_features_never_change(cluster, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("RETLAB_HOME", str(tmp_path))
    encoder, corpus = tiny_vit(), Corpus.of([Dataset.open(Location.of(dataset))]).distinct()
    first = features.features_of(cluster, encoder, corpus.take(np.arange(8)))
    for value in range(1, 13):  # the cache's files are read in a random order
        offered = np.full((len(corpus), first.shape[1]), value, np.float32)
        features.remember_features(encoder.fingerprint, "auto", corpus, offered)
    found = features.features_of(cluster, encoder, corpus)
    np.testing.assert_array_equal(found[:8], first)
    np.testing.assert_array_equal(found[8:], 1)


@pytest.mark.parametrize(
    ("width", "asked", "used"), [(384, "auto", "int8"), (384, "float32", "float32"), (256, "auto", "float32")]
)
def test_a_cpu_without_bfloat16_embeds_a_vit_s_in_int8(dataset, tmp_path, monkeypatch, width, asked, used):
    monkeypatch.setattr("retlab.encoders.precision.CPU_BFLOAT16_FLAGS", ())
    monkeypatch.setattr(feature_precision, "has_fast_int8", lambda _: True)
    encoder, options = tiny_vit(16, embed_dim=width, depth=1), {"features": {"precision": asked, "device": "cpu"}}
    table = pq.read_table(retlab.embed(encoder, dataset, tmp_path / "features.parquet", overrides=options).out)
    expected = encoder.embed_stored(Corpus.of([Dataset.open(Location.of(dataset))]), np.arange(48), DTYPES[used])
    assert table.schema.metadata[b"retlab.precision"].decode() == used
    np.testing.assert_allclose(table["features"].to_pylist(), expected, atol=2e-3)
