from pathlib import Path

import pytest
import yaml

from alignment.cli import COMMANDS, load_options_class
from alignment.config.parser import parse_command
from alignment.config.presets import PRESET_DIRECTORY, list_presets
from reward.checklist.checklist import parse_criteria
from reward.errors import InputError

ROOT = Path(__file__).parents[3]


def parse_flags(command, *flags):
    return parse_command(command, load_options_class(command), flags)


def test_flags_override_the_config_file_which_overrides_the_preset(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("num_samples: 7\nbeta: 0.3\nlearning_rate: 1e-3\nhub_token: SECRET\n")
    config = parse_flags("dpo", "--config", str(path), "--beta", "0.5", "--preset", "cpu")
    assert config.options.reward.writer == "probe"
    assert config.options.pairs.num_samples == 7
    assert config.options.training.beta == 0.5
    assert config.options.training.learning_rate == 1e-3
    assert config.resolved["beta"] == 0.5
    assert "SECRET" not in str(config.resolved)


def test_all_of_our_options_are_saved_but_only_the_trl_options_that_were_set():
    resolved = parse_flags("dpo", "--preset=cpu", "--weight_decay=0.25").resolved
    assert resolved["min_margin"] == 0.1
    assert resolved["weight_decay"] == 0.25
    assert "adam_beta1" not in resolved


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("num_sample: 2", "Did you mean `num_samples`"),
        ("num_samples: many", "invalid int"),
        ("num_samples: 0", "--num_samples: .*greater than 0.*got 0"),
        ("split: weekly", "invalid choice"),
        ("preset: huge", "invalid choice"),
    ],
)
def test_values_in_a_config_file_are_validated_like_flags(tmp_path, line, expected_message):
    path = tmp_path / "config.yaml"
    path.write_text(line)
    with pytest.raises(InputError, match=expected_message):
        parse_flags("dpo", "--config", str(path))


@pytest.mark.parametrize("preset", list_presets())
def test_every_key_of_a_preset_applies_to_its_commands(preset):
    values_by_command = {}
    for command in COMMANDS.keys() - {"forget"}:
        values_by_command[command] = parse_flags(command, "--preset", preset).resolved
    sections = yaml.safe_load((PRESET_DIRECTORY / f"{preset}.yaml").read_text())
    for title, section in sections.pop("small_gpu", {}).items():  # Its values apply only on such a GPU.
        assert section.keys() <= sections["all"].keys() | sections[title].keys()
    for item in sections.pop("all").items():
        assert any(item in values.items() for values in values_by_command.values()), item
    for title, section in sections.items():
        for command in title.split():
            assert section.items() <= values_by_command[command].items()


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*_*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_parses(recipe):
    content = yaml.safe_load(recipe.read_text())
    commands = [name for name in COMMANDS if recipe.stem.startswith(name.replace("-", "_"))]
    if commands:
        assert content.items() <= parse_flags(commands[0], "--config", str(recipe)).resolved.items()
    else:
        assert parse_criteria(content)


def test_a_password_in_a_url_is_rejected_before_it_is_printed_or_saved():
    with pytest.raises(InputError, match="password") as error:
        parse_flags("score", "--judge=http://me:SECRET@127.0.0.1/v1")
    assert "SECRET" not in str(error.value)
