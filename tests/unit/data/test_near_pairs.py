import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from retlab.data.copies import CROWD, compared_pairs, hashed_pairs


def as_set(blocks):
    return {pair for i, j in blocks for pair in zip(i.tolist(), j.tolist(), strict=True)}


def partners(vectors, cosine, random):
    """One for each row, at exactly this cosine to it."""
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    other = random.normal(size=unit.shape)
    other -= unit * (unit * other).sum(1, keepdims=True)
    other /= np.linalg.norm(other, axis=1, keepdims=True)
    return (400 * (cosine * unit + (1 - cosine**2) ** 0.5 * other)).round().astype(np.int8)


@pytest.mark.parametrize("search", [compared_pairs, hashed_pairs])
def test_both_searches_find_scikit_learns_pairs_with_a_crowd_and_blank_rows(search):
    random = np.random.default_rng(0)
    alone = random.integers(-100, 101, (500, 256)).astype(np.int8)
    crowd = partners(alone[:1].repeat(2 * CROWD, 0), 0.995, random)
    near = [partners(alone[:40], cosine, random) for cosine in (0.7, 0.85, 0.99)]
    vectors = random.permutation(np.concatenate([alone, crowd, *near, np.zeros((2 * CROWD, 256), np.int8)]))
    alike = cosine_similarity(vectors) >= 0.78
    assert as_set(search(vectors, None, 0.78)) == as_set([np.nonzero(np.triu(alike, 1))])
    assert as_set(search(vectors[:600], vectors[600:], 0.78)) == as_set([np.nonzero(alike[:600, 600:])])


@pytest.mark.parametrize(("cosine", "most_missed"), [(0.75, 0.02), (0.8, 0.002)])
def test_hashing_misses_few_pairs_even_at_the_limit(cosine, most_missed):
    random = np.random.default_rng(1)
    vectors = random.normal(0, 25, (4000, 256)).round().astype(np.int8)
    found = as_set(hashed_pairs(vectors, partners(vectors, cosine, random), 0.7))
    assert found <= {(row, row) for row in range(4000)}
    assert len(found) >= (1 - most_missed) * 4000
