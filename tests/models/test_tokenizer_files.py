"""Tokenizers in each published layout, against transformers."""

import io
import json

import pytest
import sentencepiece
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from lorgnette.checkpoints.checkpoint import Checkpoint
from lorgnette.core.errors import CheckpointError

CORPUS = [
    "The total is 1234.50, isn't it?",
    "  the   other    table\n\nrow 12",
    "Привет, мир 你好世界 café",
] * 9
TEXTS = [
    *CORPUS[:3],
    "",
    " ",
    " the\ttable \r\n 2025\n",
    "cafe\u0301 🙂 مرحبا",
    "<img>the</img> table <|end|>\nrow<row> 1<s>the</s><unk> <|endoftext|>it",
]
ADDED = {"<img>": True, "</img>": True, "<|end|>": True, "<row>": False}  # whether each is special


def load(folder):
    return Checkpoint("model", folder, folder, lambda: folder).tokenizer


def configure(folder, size=0, listed_in=None, **config):
    if listed_in == "added_tokens.json":
        ids = {text: size + n for n, text in enumerate(ADDED)}
        (folder / listed_in).write_text(json.dumps(ids))
    elif listed_in:
        config[listed_in] = {
            size + n: {"content": text, "special": special, "normalized": False}
            for n, (text, special) in enumerate(ADDED.items())
        }
    config |= {"eos_token": "<|end|>", "additional_special_tokens": ["<img>", "</img>"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def train_qwen(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"]
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.model.save(str(folder))
    return tokenizer.get_vocab_size()


def train_llama(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=350,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return 350


def assert_same(folder):
    ours = load(folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text).ids == ids, text
        for skip in (False, True):
            expected = theirs.decode(ids, skip_special_tokens=skip)
            assert ours.decode(ids, skip_special_tokens=skip) == expected


@pytest.mark.parametrize("listed_in", ["added_tokens_decoder", "added_tokens.json"])
def test_vocab_and_merges(tmp_path, listed_in):
    configure(tmp_path, train_qwen(tmp_path), listed_in, tokenizer_class="Qwen2Tokenizer")
    assert_same(tmp_path)


@pytest.mark.parametrize("listed_in", ["added_tokens_decoder", "added_tokens.json"])
@pytest.mark.parametrize(
    "config",
    [
        {"add_prefix_space": False, "legacy": True, "add_bos_token": False},
        {"add_prefix_space": True, "legacy": True, "add_bos_token": True, "add_eos_token": True},
        {},
    ],
)
def test_sentencepiece_model(tmp_path, listed_in, config):
    configure(
        tmp_path, train_llama(tmp_path), listed_in, tokenizer_class="LlamaTokenizer", **config
    )
    assert_same(tmp_path)


@pytest.mark.parametrize("prefix", [False, True, None])
@pytest.mark.parametrize("legacy", [False, True])
def test_the_config_decides_the_prefix_space_of_a_llama_tokenizer_json(tmp_path, prefix, legacy):
    config = {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": prefix, "legacy": legacy}
    configure(tmp_path, train_llama(tmp_path), "added_tokens_decoder", **config)
    older = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    older.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    older.pre_tokenizer = None
    older.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer.model").unlink()
    assert_same(tmp_path)


def test_added_tokens_keep_their_ids_after_a_gap(tmp_path):
    first = train_qwen(tmp_path) + 5
    configure(tmp_path, first, "added_tokens_decoder", tokenizer_class="Qwen2Tokenizer")
    assert load(tmp_path).encode("<img><row>").ids == [first, first + 3]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("InternLM2Tokenizer", "InternLM2Tokenizer"),
        ("Qwen2Tokenizer", "Cannot read vocab.json and merges.txt"),
        ("LlamaTokenizer", "Cannot read tokenizer.model"),
    ],
)
def test_other_classes_and_missing_files_are_named(tmp_path, kind, message):
    configure(tmp_path, tokenizer_class=kind)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)
