import codecs
import json
import re
from dataclasses import asdict, replace

import pytest

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.training import finetuning_recipes, pretraining_recipes
from hrvrl_fast.training.config import MAX_FILE_SIZE, Config, read_config
from hrvrl_fast.training.pretraining import PretrainOptions

PRETRAINING, FINETUNING = pretraining_recipes.RECIPES, finetuning_recipes.RECIPES


@pytest.fixture
def parse_config(tmp_path):
    def write_and_read(content):
        (tmp_path / "recipe.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(tmp_path / "recipe.toml")

    return write_and_read


def format_toml(values, prefix=""):
    return "".join(
        format_toml(value, f"{prefix}{name}.")
        if isinstance(value, dict)
        else f"{prefix}{name} = {json.dumps(False if value is None else value)}\n"
        for name, value in values.items()
    )


@pytest.mark.parametrize("recipes", [PRETRAINING, FINETUNING], ids=["pretrain", "finetune"])
def test_a_file_converts_any_recipe_to_any_other(parse_config, recipes):
    for expected in recipes.values():
        config = parse_config(format_toml(asdict(expected)))
        assert all(config.apply_to(recipe) == expected for recipe in recipes.values())


def test_other_fields_are_unchanged_and_integers_become_floats(parse_config):
    recipe = PRETRAINING["paper"]
    actual = parse_config("[augmentation]\nscale = 2\nsides = [1]").apply_to(recipe)
    assert actual == replace(recipe, augmentation=replace(recipe.augmentation, scale=2.0, sides=(1.0,)))
    assert repr((actual.augmentation.scale, actual.augmentation.sides)) == "(2.0, (1.0,))"


def test_a_byte_order_mark_and_crlf_are_accepted(parse_config):
    assert parse_config(codecs.BOM_UTF8 + "# é\r\n[a]\r\nb = 1\r\n".encode()).values == {"a": {"b": 1}}


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        ("augmentaton.scale", "augmentation"),
        ("segmentation.batch-size", "segmentation.batch_size"),
        ("contrastive.Batch_Size", "contrastive.batch_size"),
        ("segmentation.steps", "segmentation.settings.steps"),
        ("segmentation.settings.learning_rate", "segmentation.settings.rate"),
        ("contrastive.settings.warmup", "contrastive.settings.warmup_steps"),
        ("fundus_width", "segmenter.fundus_width"),
    ],
)
def test_an_unknown_key_is_named_with_the_nearest_valid_key(parse_config, key, nearest):
    expected = f"recipe.toml: unknown key '{key.removesuffix('.scale')}'; the nearest valid key is '{nearest}'"
    with pytest.raises(HrvrlError, match=re.escape(expected)):
        parse_config(f"{key} = 1").apply_to(PRETRAINING["default"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("segmentation = 3", "segmentation must be a table, but is 3"),
        ("segmentation.batch_size = 0", "batch_size must be an integer that is at least 1, but is 0"),
        ("segmentation.batch_size = 2.5", "must be an integer"),
        ("segmentation.batch_size = true", "must be an integer"),
        ("segmentation.batch_size.x = 1", "but is a table"),
        ("segmentation.view_size = 100", "a multiple of 16, but is 100"),
        ("segmentation.in_epochs = true", "stage 2 has no epochs"),
        ("segmentation.encoder_scale = -1", "at least 0, but is -1"),
        ("segmentation.encoder_scale = inf", "but is Infinity"),
        ("contrastive.settings.rate = '1e-3'", 'must be a number that is above 0 and below 1, but is "1e-3"'),
        ("contrastive.settings.rate = nan", "but is NaN"),
        ("contrastive.settings.muon = 1", "must be true or false"),
        ("contrastive.settings.clip = true", "above 0, or false, but is true"),
        ("contrastive.settings.schedule = 'linear'", 'must be "cosine" or "halving"'),
        ("contrastive.settings.betas = [0.9]", "an array of 2 values"),
        ("contrastive.settings.betas = [0.9, 1]", "betas[1] must be"),
        ("contrastive.settings.warmup_steps = 201", "at most the stage's 200 steps, but is 201"),
        ("augmentation.blurred = 20", "at most 1, but is 20"),
        ("augmentation.subsets = [8]", "[augmentation]: "),
        ("segmenter.fundus_width = 100", "[segmenter]: "),
    ],
)
def test_an_invalid_value_is_named(parse_config, line, message):
    with pytest.raises(HrvrlError, match=f"recipe.toml: .*{re.escape(message)}"):
        PretrainOptions(config=parse_config(line)).resolve_recipe()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("a = 1\nb: 2", r"not valid TOML .*line 2", id="syntax"),
        pytest.param("a = 1".encode("utf-16"), "not UTF-8", id="utf-16"),
        pytest.param("#" * (MAX_FILE_SIZE + 1), "limited to 64 KiB", id="large"),
        pytest.param("a = " + "[" * 10_000, "not valid TOML", id="nested"),
    ],
)
def test_an_invalid_file_is_named(parse_config, content, message):
    with pytest.raises(HrvrlError, match=f"recipe.toml: .*{message}"):
        parse_config(content)


def test_options_override_the_file_which_overrides_scaling():
    config = Config({"segmentation": {"batch_size": 5, "settings": {"steps": 200, "seed": 7}}})
    recipe = PretrainOptions(config=config).scale_to_dataset(8000).resolve_recipe()
    stage = recipe.segmentation
    assert (stage.batch_size, stage.settings.steps, stage.settings.warmup_steps, stage.settings.seed) == (5, 200, 10, 7)
    assert recipe.contrastive.batch_size == 4 * PRETRAINING["default"].contrastive.batch_size
    stage = PretrainOptions(config=config, steps=40, batch_size=2, seed=0).resolve_recipe().segmentation
    assert (stage.batch_size, stage.settings.steps, stage.settings.warmup_steps, stage.settings.seed) == (2, 40, 2, 0)
