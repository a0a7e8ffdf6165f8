"""A tokenizer from tokenizer.json or from the older files, with the ids that transformers gives."""

import codecs
import json
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from lorgnette.core.errors import CheckpointError

Json = dict[str, Any]

_ADVICE = "Save the tokenizer there with transformers' save_pretrained, or pass tokenizer=."
# The tokenizer classes that can be built without tokenizer.json, and the files that they then need.
_OLDER_FILES = {"Qwen2Tokenizer": "vocab.json and merges.txt", "LlamaTokenizer": "tokenizer.model"}
# Qwen2Tokenizer cuts text into words by this pattern before it merges their bytes.
_QWEN_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(name: str, folder: Path, config: Json) -> Tokenizer:
    """Loads the tokenizer in a folder, whose tokenizer_config.json is `config`.

    `name` is the model's, for error messages.
    """
    tokenizer_class = _tokenizer_class(config)
    tokenizer = _read_tokenizer(name, folder, config, tokenizer_class)

    # A tokenizer that was saved after training may remember these two settings, and would then cut
    # or pad prompts silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()

    # SmolLM's tokenizer.json splits text at every digit, but transformers drops that rule. We do
    # too, because vLLM serves with transformers' tokenizer and adapters are trained with it.
    if _splits_digits_first(tokenizer) and config.get("tokenizer_class") == "GPT2Tokenizer":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)

    # Some byte-level tokenizers also name LlamaTokenizer as their class. They have no byte
    # fallback and do not write a space as "▁", so their rules must be left alone.
    if tokenizer_class == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        _set_llama_spaces(tokenizer, config)
    return tokenizer


def has_tokenizer(folder: Path, config: Json) -> bool:
    """Whether a folder holds a vocabulary in a form that `load_tokenizer` reads."""
    if (folder / "tokenizer.json").is_file():
        return True
    has_older_file = (folder / "vocab.json").is_file() or (folder / "tokenizer.model").is_file()
    return has_older_file and _tokenizer_class(config) in _OLDER_FILES


def _tokenizer_class(config: Json) -> str:
    return str(config.get("tokenizer_class") or "unnamed").removesuffix("Fast")


def _read_tokenizer(name: str, folder: Path, config: Json, tokenizer_class: str) -> Tokenizer:
    json_path = folder / "tokenizer.json"
    has_json = json_path.is_file()
    if not has_json and tokenizer_class not in _OLDER_FILES:
        raise CheckpointError(
            f"{name} has no tokenizer.json, which its tokenizer class ({tokenizer_class}) needs. "
            f"{_ADVICE}"
        )
    try:
        if has_json:
            # The library's own reader fails on a byte order mark.
            return Tokenizer.from_buffer(json_path.read_bytes().removeprefix(codecs.BOM_UTF8))
        if tokenizer_class == "Qwen2Tokenizer":
            return _from_vocab_and_merges(folder, config)
        return _from_sentencepiece(folder, config)
    except Exception as error:  # the tokenizers library raises nothing narrower
        files = "tokenizer.json" if has_json else _OLDER_FILES[tokenizer_class]
        raise CheckpointError(f"Cannot read {files} of {name}: {error}. {_ADVICE}") from error


def _splits_digits_first(tokenizer: Tokenizer) -> bool:
    steps = tokenizer.pre_tokenizer
    if not isinstance(steps, pre_tokenizers.Sequence):
        return False
    return isinstance(steps[0], pre_tokenizers.Digits)


def _from_vocab_and_merges(folder: Path, config: Json) -> Tokenizer:
    """Builds what transformers' Qwen2Tokenizer does."""
    vocab, merges = models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    defaults = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
    config = defaults | config
    tokenizer = _build_bpe(vocab, merges, read_added_tokens(folder, config), config)

    split_words = pre_tokenizers.Split(Regex(_QWEN_WORD_PATTERN), "isolated")
    add_prefix_space = bool(config.get("add_prefix_space"))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split_words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _from_sentencepiece(folder: Path, config: Json) -> Tokenizer:
    """Builds what transformers' LlamaTokenizer does, but for its handling of spaces."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    vocab = {model.id_to_piece(token_id): token_id for token_id in range(model.get_piece_size())}

    # Any two pieces that spell a third one merge into it. transformers ranks the merges by the id
    # of that third piece, not by its score.
    merges = []
    for piece in vocab:
        for cut in range(1, len(piece)):
            if piece[:cut] in vocab and piece[cut:] in vocab:
                merges.append((piece[:cut], piece[cut:]))

    control_pieces = [piece for piece, token_id in vocab.items() if model.is_control(token_id)]
    defaults = {
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "additional_special_tokens": control_pieces,
    }
    config = defaults | config
    return _build_bpe(vocab, merges, read_added_tokens(folder, config), config, byte_fallback=True)


def _set_llama_spaces(tokenizer: Tokenizer, config: Json) -> None:
    """Puts a space before text where tokenizer_config.json says, whatever tokenizer.json does."""
    add_prefix_space = config.get("add_prefix_space") is not False
    if not add_prefix_space:
        prepend_scheme = "never"
    elif config.get("legacy"):
        prepend_scheme = "always"
    else:
        prepend_scheme = "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)

    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if add_prefix_space:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)


def read_added_tokens(folder: Path, config: Json) -> dict[int, AddedToken]:
    """Returns the added tokens by id, from tokenizer_config.json or else added_tokens.json."""
    if "added_tokens_decoder" in config:
        listed = config["added_tokens_decoder"]
        return {int(token_id): AddedToken(**token) for token_id, token in listed.items()}
    path = folder / "added_tokens.json"
    if not path.is_file():
        return {}
    special = _special_tokens(config)
    ids = json.loads(path.read_bytes())
    return {token_id: AddedToken(text, special=text in special) for text, token_id in ids.items()}


def _build_bpe(
    vocab: dict[str, int],
    merges: list[tuple[str, str]],
    added_tokens: dict[int, AddedToken],
    config: Json,
    *,
    byte_fallback: bool = False,
) -> Tokenizer:
    # An added token keeps its id only if the vocabulary has it. Otherwise the library would give
    # it the next free id.
    added_ids = {token.content: token_id for token_id, token in added_tokens.items()}
    vocab = vocab | added_ids
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=byte_fallback))
    other_special = _special_tokens(config) - added_ids.keys()
    tokenizer.add_special_tokens([text for text in other_special if text in vocab])
    tokenizer.add_tokens(list(added_tokens.values()))
    tokenizer.post_processor = _bos_and_eos_processor(vocab, config)
    return tokenizer


def _bos_and_eos_processor(vocab: dict[str, int], config: Json) -> processors.TemplateProcessing:
    """Returns the step that puts BOS before a text and EOS after it, if the config asks for it."""
    bos = _token_text(config.get("bos_token"))
    eos = _token_text(config.get("eos_token"))
    before = []
    if bos and config.get("add_bos_token"):
        before.append(bos)
    after = []
    if eos and config.get("add_eos_token"):
        after.append(eos)
    return processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(text, vocab[text]) for text in {*before, *after}],
    )


def _special_tokens(config: Json) -> set[str]:
    """Returns the text of every token that tokenizer_config.json names or lists as special."""
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    special = {_token_text(token) for token in listed}
    for key, token in config.items():
        if key.endswith("_token") and isinstance(token, str | dict):
            special.add(_token_text(token))
    return special


def _token_text(token: str | Json | None) -> str:
    """Returns a token's text, which a config gives as a string or as an AddedToken's fields."""
    if isinstance(token, dict):
        return str(token["content"])
    return str(token or "")
