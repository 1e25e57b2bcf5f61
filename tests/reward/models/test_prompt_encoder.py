"""Prompts that are encoded by section have exactly the tokens of whole prompts."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from reward.checklist.judges import JudgeInput, LabelJudge
from reward.checklist.judges.label import JUDGE_PROFILE_LAST
from reward.checklist.prompts import JUDGE_ONE_CRITERION
from reward.models.prefix_sharing.tree import PrefixTree
from reward.models.template import ChatTemplate
from reward.models.transformers_model import TransformersModel
from tests.conftest import CROSS_ENCODER, NLI_MODEL, SMOLLM
from tests.model_families import MODEL_FAMILIES, create_tokenizer

FRAGMENTS = [
    *("\n", "\n\n", " ", "\r\n", "\t", ">", "<", "/", '"', "a", "Does", "'s", "12", "\u0301", "茶", "😀"),
    *("\n</div>\n", "\n</b>\n<", "</response>\n", "<|im_end|>", "</think>\n", "/think", "PROBE_TAIL"),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
JUDGE_INPUTS = st.builds(JudgeInput, TEXTS, TEXTS, TEXTS, st.tuples(TEXTS, TEXTS))
SPLIT_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PRE_TOKENIZERS = {
    "punctuation joins newlines, as in Qwen, Llama 3 and gpt-oss": pre_tokenizers.Split(
        Regex(SPLIT_PATTERN), "isolated"
    ),
    "a prefix space, as in Llama 2": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    "none, so that tokens span sections": None,
}
PLAIN_TEMPLATE = "[{{ messages[0].content | trim }}]"
CONTENT_DEPENDENT_TEMPLATE = (
    "{% set text = messages[0].content %}{{ 'long' if '12' in text }}[{{ text | replace('/think', '') }}]"
    "{{ '<think>' if '/think' in text }}"
)


def build_chats(judge_input, template=JUDGE_ONE_CRITERION):
    fields = {"profile": judge_input.profile, "query": judge_input.query, "response": judge_input.response}
    return [template(**fields, criterion=criterion) for criterion in judge_input.criteria]


def assert_matches_whole_prompts(template, judge_input):
    chats = build_chats(judge_input)
    texts = [template.render(chat, add_generation_prompt=True) + template.answer_prefix for chat in chats]
    expected = template.tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert template.encode_prompts(chats, skip_reasoning=True) == expected


@cache
def load_family_template(name):
    return ChatTemplate(create_tokenizer(MODEL_FAMILIES[name].template_name), name)


@cache
def load_real_template(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return ChatTemplate(tokenizer, name)


@cache
def train_template(pre_tokenizer_name, chat_template):
    """Train a BPE tokenizer on the judge's prompts, so that it merges as much as its pre-tokenizer allows."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = PRE_TOKENIZERS[pre_tokenizer_name]
    texts = [build_chats(JudgeInput(text, text, text, (text,)))[0][0]["content"] for text in FRAGMENTS]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=230, show_progress=False))
    return ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template), "bpe")


@pytest.mark.parametrize("name", MODEL_FAMILIES)
@settings(max_examples=15)
@given(JUDGE_INPUTS)
def test_real_templates_give_the_same_tokens(name, judge_input):
    assert_matches_whole_prompts(load_family_template(name), judge_input)


@pytest.mark.parametrize("name", [SMOLLM, NLI_MODEL, CROSS_ENCODER], ids=["BPE", "Unigram", "WordPiece"])
@given(JUDGE_INPUTS)
def test_real_tokenizers_give_the_same_tokens(name, judge_input):
    assert_matches_whole_prompts(load_real_template(name), judge_input)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
@given(JUDGE_INPUTS, st.sampled_from([PLAIN_TEMPLATE, CONTENT_DEPENDENT_TEMPLATE]))
def test_other_pre_tokenizers_and_templates_give_the_same_tokens(name, judge_input, chat_template):
    assert_matches_whole_prompts(train_template(name, chat_template), judge_input)


@pytest.mark.parametrize(
    ("profile_last", "template"), [(False, JUDGE_ONE_CRITERION), (True, JUDGE_PROFILE_LAST)]
)
@settings(max_examples=20)
@given(judge_input=JUDGE_INPUTS)
def test_a_judge_builds_the_prompts_of_its_template(tiny_model, profile_last, template, judge_input):
    chats, _ = LabelJudge(tiny_model, profile_last=profile_last).build_chats(judge_input)
    assert chats == build_chats(judge_input, template)


def test_judging_tokenizes_and_renders_each_text_once(create_tiny_model, monkeypatch):
    tokenized_texts = []
    rendered_chats = []
    tokenize_texts = ChatTemplate._tokenize_texts
    render = ChatTemplate.render

    def record_tokenization(template, texts):
        tokenized_texts.extend(texts)
        return tokenize_texts(template, texts)

    def record_rendering(template, chat, **kwargs):
        rendered_chats.append(chat)
        return render(template, chat, **kwargs)

    monkeypatch.setattr(ChatTemplate, "_tokenize_texts", record_tokenization)
    monkeypatch.setattr(ChatTemplate, "render", record_rendering)
    responses = [f"RESPONSE_{index}" for index in range(4)]
    criteria = tuple(f"CRITERION_{index}" for index in range(4))
    judge = LabelJudge(TransformersModel(create_tiny_model()), min_label_mass=0)
    judge.judge([JudgeInput("PROFILE_0", "QUERY_0", response, criteria) for response in responses])

    for text in ["PROFILE_0", "QUERY_0", *responses, *criteria]:
        assert str(tokenized_texts).count(text) == 1
    for text in [*responses, *criteria]:
        assert str(rendered_chats).count(text) == 1


@pytest.mark.parametrize(
    ("profile_last", "profiles"), [(False, ["", ""]), (True, ["Likes lists.", "Likes jokes."])]
)
def test_a_response_that_two_users_rank_is_computed_once(tiny_model, monkeypatch, profile_last, profiles):
    trees = []
    from_sequences = PrefixTree.from_sequences
    judge = LabelJudge(tiny_model, min_label_mass=0, profile_last=profile_last)
    inputs = []
    for user_index, profile in enumerate(profiles):
        for index in range(20):
            inputs.append(JudgeInput(profile, "Tea?", f"{index} zebra", (f"It suits user {user_index}.",)))
    expected = [judge.judge([judge_input])[0].scores for judge_input in inputs[::13]]

    def record_tree(prompts):
        trees.append(from_sequences(prompts))
        return trees[-1]

    monkeypatch.setattr(PrefixTree, "from_sequences", record_tree)
    verdicts = judge.judge(inputs)

    marker_id = tiny_model.template.tokenizer.encode(" zebra")[-1]
    assert sum((tree.tokens == marker_id).sum() for tree in trees) == 20
    for verdict, scores in zip(verdicts[::13], expected, strict=True):
        assert verdict.scores == pytest.approx(scores, abs=1e-4)
