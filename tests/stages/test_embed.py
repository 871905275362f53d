import numpy as np
import pyarrow.parquet as pq
import pytest

import retlab
from retlab.stages import features
from support.models import tiny_vit


def test_an_embed_that_is_cut_off_goes_on_from_what_it_cached(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("RETLAB_HOME", str(tmp_path))
    monkeypatch.setattr("retlab.stages.actors.ROWS_PER_BLOCK", {"cpu": 8})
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
