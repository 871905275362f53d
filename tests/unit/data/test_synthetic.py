import numpy as np

from retlab.data.synthetic import synthetic_eye


def test_the_mask_marks_where_lesions_changed_the_eye():
    healthy, diseased = synthetic_eye(5), synthetic_eye(5, lesions=6)
    change = np.abs(np.asarray(diseased.image, int) - np.asarray(healthy.image)).sum(2)
    assert not healthy.lesion_mask.any()
    assert change[diseased.lesion_mask].mean() > 60
    assert change[~diseased.lesion_mask].mean() < 1


def test_a_right_eye_has_its_disc_on_the_right():
    eyes = [synthetic_eye(seed, 64) for seed in range(8)]
    disc_columns = [np.asarray(eye.image)[..., 2].max(0).argmax() for eye in eyes]
    assert [eye.side for eye in eyes] == ["right" if column > 32 else "left" for column in disc_columns]
    assert {eye.side for eye in eyes} == {"left", "right"}
