"""`export` writes a verified model that plain transformers loads, or writes nothing."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from alignment.cli import main
from alignment.export import exporter
from alignment.export.exporter import export_policy
from alignment.training.trainer_factory import EXCLUDED_MODULE_PATTERN
from reward.errors import InputError
from tests.model_families import MODEL_FAMILIES, TEXT, ModelFamily, save_family_model

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format_1"
INPUT_IDS = torch.arange(40, 60)[None]
CHAT = [{"role": "user", "content": "Tea?"}]
TIED_FAMILY = ModelFamily("Qwen3ForCausalLM", "qwen3", "<eos>", {**TEXT, "tie_word_embeddings": True})


def load_plain_model(directory):
    architecture = AutoConfig.from_pretrained(directory).architectures[0]
    return getattr(transformers, architecture).from_pretrained(directory, dtype="float32")


def compute_logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=INPUT_IDS).logits


def save_adapter(base_path, directory, scale=0.1, added_tokens=(), **lora_options):
    """Save an adapter whose trainable weights have moved by about `scale`, and return its logits."""
    torch.manual_seed(0)
    model = load_plain_model(base_path)
    tokenizer = AutoTokenizer.from_pretrained(base_path)
    if added_tokens:
        tokenizer.add_tokens(list(added_tokens))
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"target_modules": "all-linear", **lora_options}
    if model.config.get_text_config() is not model.config:
        options["exclude_modules"] = EXCLUDED_MODULE_PATTERN
    model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += scale * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return compute_logits(model)


def assert_logits_match(directory, expected_logits):
    logits = compute_logits(load_plain_model(directory))
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def base_path(tmp_path_factory):
    """A model with tied embeddings, stored in bfloat16."""
    path = save_family_model(TIED_FAMILY, tmp_path_factory.mktemp("base"))
    AutoModelForCausalLM.from_pretrained(path, dtype="bfloat16").save_pretrained(path)
    return path


@pytest.fixture
def adapter_path(base_path, tmp_path):
    save_adapter(base_path, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def format_1_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "format_1"))
    return Path("run")


@pytest.mark.parametrize("family_name", MODEL_FAMILIES)
def test_every_family_exports_with_the_logits_of_its_adapter(family_name, tmp_path):
    family = MODEL_FAMILIES[family_name]
    base_path = save_family_model(family, tmp_path / "base")
    Path(base_path, "preprocessor_config.json").write_text('{"do_resize": true}')
    expected_logits = save_adapter(base_path, tmp_path / "adapter")

    record = export_policy(tmp_path / "adapter", tmp_path / "export")

    assert_logits_match(tmp_path / "export", expected_logits)
    assert record["verification"]["adapter_effect"] > 0.01
    assert AutoConfig.from_pretrained(tmp_path / "export").architectures == [family.architecture]
    assert (tmp_path / "export/preprocessor_config.json").read_text() == '{"do_resize": true}'


def test_a_format_1_run_exports_without_personal_text(format_1_run, tmp_path):
    base_model = AutoModelForCausalLM.from_pretrained("models/policy", dtype="float32")
    expected_logits = compute_logits(PeftModel.from_pretrained(base_model, "run/model"))

    main(["export", "--run=run", f"--output_dir={tmp_path / 'export'}"])

    assert_logits_match(tmp_path / "export", expected_logits)
    contents = b"".join(path.read_bytes() for path in (tmp_path / "export").iterdir())
    assert str(tmp_path).encode() not in contents
    for vote in map(json.loads, Path("votes.jsonl").read_text().splitlines()):
        assert vote["user_id"].encode() not in contents
        assert vote["prompt"].encode() not in contents
    assert len({path.stat().st_mode for path in (tmp_path / "export").iterdir()}) == 1
    assert not (tmp_path / "export/adapter_config.json").exists()


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_run_of_two_rounds_exports_its_last_round(use_peft, tmp_path):
    base_path = shutil.copytree(FIXTURE_DIRECTORY / "models/policy", tmp_path / "base")
    (base_path / "LICENSE").write_text("Terms")
    flags = "--preset=cpu --pair_sources=votes --quality_floor=false --reward=checklist --rounds=2"
    flags += (
        " --max_steps=1 --warmup_steps=0 --learning_rate=0.05 --bf16=false --held_out=1 --max_new_tokens=2"
    )
    paths = {
        "data": FIXTURE_DIRECTORY / "votes.jsonl",
        "judge": FIXTURE_DIRECTORY / "models/judge",
        "writer": FIXTURE_DIRECTORY / "catalog.yaml",
        "model_name_or_path": base_path,
        "output_dir": tmp_path / "run",
    }
    path_flags = [f"--{name}={path}" for name, path in paths.items()]
    main(["dpo", *flags.split(), *path_flags, f"--use_peft={use_peft}"])

    export_policy(tmp_path / "run", tmp_path / "export")

    trained_logits = compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"))
    first_logits = compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "run/rounds/1"))
    assert_logits_match(tmp_path / "export", trained_logits)
    assert (trained_logits - first_logits).abs().max() > 0.01
    assert (tmp_path / "export/LICENSE").read_text() == "Terms"
    assert AutoConfig.from_pretrained(tmp_path / "export").use_cache


@pytest.mark.parametrize(
    ("adapter_options", "expected_tied"),
    [
        ({"added_tokens": ["<new>"]}, True),
        ({"added_tokens": ["<new>"], "modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "q_proj"]}, False),
        ({"target_modules": ["lm_head"]}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_changed_embeddings_are_exported(adapter_options, expected_tied, base_path, tmp_path):
    expected_logits = save_adapter(base_path, tmp_path / "adapter", **adapter_options)

    export_policy(tmp_path / "adapter", tmp_path / "export", "float32")

    assert_logits_match(tmp_path / "export", expected_logits)
    config = AutoConfig.from_pretrained(tmp_path / "export")
    assert config.tie_word_embeddings == expected_tied
    assert config.vocab_size == len(AutoTokenizer.from_pretrained(tmp_path / "export"))


@pytest.mark.parametrize(("scale", "expected_dtype"), [(0.1, torch.bfloat16), (1e-4, torch.float32)])
def test_the_base_dtype_is_kept_unless_it_rounds_the_update_away(scale, expected_dtype, base_path, tmp_path):
    save_adapter(base_path, tmp_path / "adapter", scale)

    export_policy(tmp_path / "adapter", tmp_path / "export")

    assert AutoModelForCausalLM.from_pretrained(tmp_path / "export").dtype == expected_dtype


def test_a_failed_verification_leaves_no_files(adapter_path, tmp_path):
    with pytest.raises(InputError, match="Nothing was exported: in bfloat16"):
        export_policy(adapter_path, tmp_path / "exports/new", "bfloat16", tolerance=1e-6)

    assert not any((tmp_path / "exports").iterdir())


def test_default_requests_get_the_prompt_and_stop_token_of_training(adapter_path, tmp_path):
    export_policy(adapter_path, tmp_path / "export")

    original = AutoTokenizer.from_pretrained(adapter_path)
    exported = AutoTokenizer.from_pretrained(tmp_path / "export")
    options = {"tokenize": False, "add_generation_prompt": True}
    training_prompt = original.apply_chat_template(CHAT, enable_thinking=False, **options)
    thinking_prompt = original.apply_chat_template(CHAT, enable_thinking=True, **options)
    assert training_prompt != thinking_prompt
    assert exported.apply_chat_template(CHAT, **options) == training_prompt
    assert exported.apply_chat_template(CHAT, enable_thinking=True, **options) == thinking_prompt
    stop_token_ids = load_plain_model(tmp_path / "export").generation_config.eos_token_id
    assert stop_token_ids == original.convert_tokens_to_ids(["<eos>", "<|im_end|>"])


def test_a_directory_written_during_the_export_is_not_replaced(adapter_path, tmp_path, monkeypatch):
    (tmp_path / "export").mkdir()

    def write_concurrently(record):
        (tmp_path / "export/notes.txt").write_text("mine")
        return ""

    monkeypatch.setattr(exporter, "render_model_card", write_concurrently)

    with pytest.raises(InputError, match="already exists"):
        export_policy(adapter_path, tmp_path / "export")

    assert [path.name for path in (tmp_path / "export").iterdir()] == ["notes.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "export"]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--output_dir=new", "--run is required"),
        ("--run=missing --output_dir=new", "is not a directory"),
        ("--run=fusion --output_dir=new", "is a run of `train-fusion`"),
        ("--run=generator/model --output_dir=new", "is a checklist generator"),
        ("--run=cache --output_dir=new", "is not a model"),
        ("--run=run --output_dir=models", "already exists"),
        ("--run=run --output_dir=votes.jsonl", "already exists"),
        ("--run=run --output_dir=run/model/merged", "which a run can replace or delete"),
        ("--run=run --output_dir=new --tolerance=0", "--tolerance"),
    ],
)
def test_invalid_input_is_rejected(flags, expected_message, format_1_run):
    with pytest.raises(SystemExit, match=expected_message):
        main(["export", *flags.split()])

    assert not Path("new").exists()


def test_a_failed_gate_is_reported(format_1_run, capsys):
    Path("run/results.json").write_text('{"failed_gates": ["The win rate is 0.2."]}')

    main(["export", "--run=run", "--output_dir=new"])

    assert "failed its release gates. The win rate is 0.2." in capsys.readouterr().out


def test_a_model_that_exceeds_the_memory_is_rejected_before_it_loads(format_1_run):
    config = json.loads(Path("models/policy/config.json").read_text())
    Path("models/policy/config.json").write_text(json.dumps({**config, "intermediate_size": 10**12}))

    with pytest.raises(InputError, match="of RAM in float32"):
        export_policy(format_1_run, Path("new"))


def test_an_unfinished_run_is_rejected(format_1_run):
    shutil.rmtree("run/model")

    with pytest.raises(InputError, match="has no trained model"):
        export_policy(format_1_run, Path("new"))
