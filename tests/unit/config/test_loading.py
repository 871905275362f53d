import pytest
from hypothesis import given
from hypothesis import strategies as st

from retlab.config.loading import as_earlier_releases_read, load_recipe, recipe_names, to_yaml
from retlab.errors import UserError
from retlab.io.records import flatten


def test_the_recipes_load_and_survive_being_saved(tmp_path):
    assert recipe_names() == [
        "base",
        "base-vit",
        "careful",
        "demo",
        "demo-views",
        "mae",
        "paper",
        "paper-aux",
        "small",
        "small-vit",
        "tiny-mae",
        "tiny-retmae",
        "views",
    ]
    for name in recipe_names():
        (tmp_path / "config.yaml").write_text(to_yaml(load_recipe(name)))
        assert load_recipe(tmp_path / "config.yaml") == load_recipe(name)


def test_the_paper_recipe_has_the_published_values():
    paper = load_recipe("paper")
    assert (paper.train.batch_size, paper.train.epochs, paper.optimizer.lr) == (768, 100, 3e-4)
    assert (paper.loss.hmi_weight, paper.loss.hmi_start, paper.loss.bound) == (0.1, 0.4, "donsker-varadhan")
    assert load_recipe("paper-aux").loss.aux_weight == 0.01
    assert load_recipe("mae").loss.hmi_weight == load_recipe("mae").loss.aux_weight == 0


def test_a_file_extends_a_recipe_and_overrides_come_last(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: small-vit\ntrain.epochs: 7\noptimizer: {lr: 1e-5}\nseed: 1")
    settings = load_recipe(tmp_path / "mine.yaml", ["seed=2", "train.steps=9"])
    assert (settings.train.epochs, settings.train.batch_size, settings.train.steps) == (7, 16, 9)
    assert (settings.optimizer.lr, settings.optimizer.layer_decay, settings.seed) == (1e-5, 0.7, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: [", "not valid YAML"),
        ("- 1", "must hold settings"),
        ("extends: mine.yaml", "extends itself"),
        ("steps: 4", "Did you mean 'train.steps'"),
        ("loss: {hmi_weight: .nan}", "loss.hmi_weight"),
        ("frequency: {ratio: 25}", "frequency.ratio.*less than or equal to 1"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, content, message):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "mine.yaml")


@given(st.sampled_from(["seed", "train", "train.steps", "train.steps.x", "model.encoder", "."]), st.text(max_size=12))
def test_any_override_is_taken_or_explained(key, value):
    try:
        settings = load_recipe("demo", [f"{key}={value}"])
    except UserError as error:
        message = str(error)
    else:
        message = f"Settings {settings}"
    assert "etting" in message


def test_the_worker_count_does_not_make_a_different_run():
    assert load_recipe("small", ["train.workers=4"]).decisive() == load_recipe("small").decisive()
    assert load_recipe("small", ["train.accumulation=4"]).decisive() != load_recipe("small").decisive()


@pytest.mark.parametrize("recipe", ["small", "base", "demo-views"])
def test_the_default_recipes_train_the_vit_with_all_four_terms(recipe):
    settings = load_recipe(recipe)
    used = {name for name, term in settings.loss.terms().items() if term.weight}
    assert used == {"reconstruction", "hmi", "lesions", "start_views"}
    assert settings.views.train_vit


@pytest.mark.parametrize("change", ["train.batch_size=8", "train.epochs=3", "loss.hmi_weight=0", "seed=1"])
@pytest.mark.parametrize("recipe", ["small", "views"])
def test_a_setting_changes_nothing_but_itself(recipe, change):
    before, after = (flatten(load_recipe(recipe, changes).model_dump()) for changes in ([], [change]))
    assert [key for key in before if before[key] != after[key]] == [change.partition("=")[0]]


def test_the_matched_pair_differs_in_highfreqmi_alone():
    assert load_recipe("tiny-retmae").loss.hmi_weight > 0
    assert load_recipe("tiny-mae") == load_recipe("tiny-retmae", ["loss.hmi_weight=0"])


def test_a_file_that_extends_small_is_also_known_by_what_it_meant_before(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("extends: small\nseed: 3")
    meant = list(as_earlier_releases_read(file, None))
    views = {"join": True, "textures": True, "train_vit": False, "features": 1024}
    assert load_recipe("small-vit", {"seed": 3, "views": views}) in meant
    assert load_recipe("small-vit", ["seed=3"]) in meant


def test_a_run_that_would_learn_nothing_is_refused():
    with pytest.raises(UserError, match="would learn nothing"):
        load_recipe("paper", ["views.train_vit=false"])
