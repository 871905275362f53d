import numpy as np
import pytest

from retlab.config.lesions import LesionKind, LesionSettings
from retlab.config.loading import load_recipe, resolve
from retlab.config.settings import PretrainSettings
from retlab.data.lesions import in_cells, plant
from retlab.errors import UserError

GREY = np.full((512, 512, 3), 160, np.uint8)
ROUND = {"radius": [12, 12], "contrast": [0.5, 0.5], "colour": [0, -1, 0], "roughness": 0, "sharpness": 6}


def planted(seed, photograph=GREY, window=None, **changes):
    return plant(photograph, {"spot": LesionKind(**ROUND | changes)}, np.random.default_rng(seed), window=window)


def test_lesions_have_their_area_number_and_colour_and_the_rest_is_untouched():
    draws = [planted(seed, clusters=8) for seed in range(20)]
    images, masks = np.stack([image for image, _ in draws]), np.stack([mask[0] for _, mask in draws])
    assert masks.sum((1, 2)).mean() == pytest.approx(8 * np.pi * 12**2, rel=0.2)
    assert np.median(images[masks], 0) == pytest.approx([160, 85, 160], abs=12)
    assert np.quantile(np.abs(images[::4][~masks[::4]] - 160.0), 0.98) <= 2


def test_a_window_gets_its_share_and_a_small_photograph_smaller_lesions():
    whole = np.mean([planted(seed, GREY[:128, :128], clusters=20)[1].mean() for seed in range(30)])
    part = np.mean([planted(seed, window=(100, 200, 256), clusters=20)[1].mean() for seed in range(30)])
    assert (whole, part) == pytest.approx([20 * np.pi * (12 / 512) ** 2] * 2, rel=0.25)


def test_nothing_is_planted_in_the_surround_or_beyond_its_reach():
    half_black = GREY * (np.arange(512) < 256)[:, None].astype(np.uint8)
    rows, columns = np.nonzero(planted(0, half_black, clusters=100, reach=0.5)[1][0])
    assert columns.max() < 256 + 14
    assert 90 < np.hypot(rows - 256, columns - 256).max() < 128 + 50


def test_a_cell_holds_any_part_of_a_lesion():
    masks = np.zeros((2, 12, 12), bool)
    masks[1, 3:5, 11] = True
    assert np.argwhere(in_cells(masks, 4)).tolist() == [[1, 0, 2], [1, 1, 2]]


def test_a_file_changes_adds_and_drops_kinds_and_isnt_needed_again(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(f"dot: {{radius: [2, 3], clusters: 9}}\ndust: {{clusters: 0}}\nspot: {ROUND}", "utf-8-sig")
    settings = load_recipe("demo", [f"lesions.file={file}", "lesions.kinds.dot.radius=1,4", "loss.lesions_weight=1"])
    kinds, usual = settings.lesions.planted(), LesionSettings().planted()
    assert kinds["dot"] == usual["dot"].model_copy(update={"radius": (1, 4), "clusters": 9})
    assert kinds.keys() ^ usual.keys() == {"spot", "dust"}
    file.unlink()
    assert resolve(PretrainSettings, None, settings.model_dump()).decisive() == settings.decisive()
    assert list(settings.decisive()["lesions"]["spot"]["radius"]) == [12, 12]
    assert "dot" not in load_recipe("demo").decisive()["lesions"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no file"),
        ("dot: {radius: [1, 2}", "not valid YAML"),
        ("- dot", "each kind's name and values"),
        ("", "each kind's name and values"),
        ("dots: {radius: [1, 2]}", "'dots' needs a contrast.*built-in kinds: dot"),
        ("dot: {radius: [3, 1]}", "lesions.kinds.dot.radius: give the lowest value and then the highest"),
        ("dot: {radius: 3}", "lesions.kinds.dot.radius: give the lowest"),
        ("dot: {contrast: [10, 40]}", "dot.contrast.0: input should be less than or equal to 1"),
        ("dot: {colour: [1, 1]}", "dot.colour: .* at least 3 items"),
        ("dot: {color: [1, 1, 1]}", "Unknown setting 'lesions.kinds.dot.color'"),
        (str({name: {"clusters": 0} for name in LesionSettings().planted()}), "nothing would be planted"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message, tmp_path):
    if text is not None:
        (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe("demo", {"lesions.file": str(tmp_path / "mine.yaml")})
