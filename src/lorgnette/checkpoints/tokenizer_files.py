"""A tokenizer from tokenizer.json or from the older files, with the ids that transformers gives."""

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
_OLDER_FILES = {"Qwen2Tokenizer": "vocab.json and merges.txt", "LlamaTokenizer": "tokenizer.model"}
_QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def load_tokenizer(name: str, folder: Path, config: Json) -> Tokenizer:
    """`config` is the folder's tokenizer_config.json; `name` is for error messages."""
    kind = str(config.get("tokenizer_class") or "unnamed").removesuffix("Fast")
    whole = (folder / "tokenizer.json").is_file()
    if not whole and kind not in _OLDER_FILES:
        raise CheckpointError(
            f"{name} has no tokenizer.json, which its tokenizer class ({kind}) needs. {_ADVICE}"
        )
    try:
        if whole:
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        else:
            tokenizer = (
                _qwen(folder, config) if kind == "Qwen2Tokenizer" else _llama(folder, config)
            )
    except Exception as error:  # the library raises nothing narrower
        files = "tokenizer.json" if whole else _OLDER_FILES[kind]
        raise CheckpointError(f"Cannot read {files} of {name}: {error}. {_ADVICE}") from error
    # A tokenizer saved after training may remember these, and would cut prompts without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # transformers, which vLLM serves with and adapters are trained with, drops SmolLM's splitting at digits.
    rules = tokenizer.pre_tokenizer
    smollm = isinstance(rules, pre_tokenizers.Sequence) and isinstance(
        rules[0], pre_tokenizers.Digits
    )
    if smollm and config.get("tokenizer_class") == "GPT2Tokenizer":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # Some byte-level tokenizers name this class too; their rules have nothing to do with "▁".
    if kind == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False):
        _set_llama_spaces(tokenizer, config)
    return tokenizer


def _qwen(folder: Path, config: Json) -> Tokenizer:
    vocab, merges = models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    config = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>") | config
    tokenizer = _assemble(vocab, merges, _added_tokens(folder, config), config)
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"), to_bytes]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _llama(folder: Path, config: Json) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    vocab = {pieces.id_to_piece(index): index for index in range(pieces.get_piece_size())}
    # Any two pieces that spell a third merge. transformers ranks merges by that piece's id, not by its score.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in vocab
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    controls = [piece for piece, index in vocab.items() if pieces.is_control(index)]
    defaults = {
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "additional_special_tokens": controls,
    }
    config = defaults | config
    return _assemble(vocab, merges, _added_tokens(folder, config), config, byte_fallback=True)


def _set_llama_spaces(tokenizer: Tokenizer, config: Json) -> None:
    """Whatever tokenizer.json says, tokenizer_config.json decides where a space is put in front."""
    prefix = config.get("add_prefix_space") is not False
    scheme = "never" if not prefix else "always" if config.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        [*steps, decoders.Strip(" ", left=1)] if prefix else steps
    )


def _added_tokens(folder: Path, config: Json) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in config:
        return {
            int(index): AddedToken(**token)
            for index, token in config["added_tokens_decoder"].items()
        }
    if not (path := folder / "added_tokens.json").is_file():
        return {}
    special = _special_tokens(config)
    return {
        index: AddedToken(text, special=text in special)
        for text, index in json.loads(path.read_bytes()).items()
    }


def _assemble(
    vocab: dict[str, int],
    merges: list[tuple[str, str]],
    added: dict[int, AddedToken],
    config: Json,
    *,
    byte_fallback: bool = False,
) -> Tokenizer:
    # An added token keeps its id only if the vocabulary has it; otherwise it would get the next free one.
    vocab = vocab | {token.content: index for index, token in added.items()}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=byte_fallback))
    unlisted = _special_tokens(config) - {token.content for token in added.values()}
    tokenizer.add_special_tokens([text for text in unlisted if text in vocab])
    tokenizer.add_tokens(list(added.values()))
    bos, eos = _spelling(config.get("bos_token")), _spelling(config.get("eos_token"))
    before = [bos] if bos and config.get("add_bos_token") else []
    after = [eos] if eos and config.get("add_eos_token") else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(text, vocab[text]) for text in {*before, *after}],
    )
    return tokenizer


def _special_tokens(config: Json) -> set[str]:
    named = [
        token
        for key, token in config.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    ]
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    return {_spelling(token) for token in (*named, *listed)}


def _spelling(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")
