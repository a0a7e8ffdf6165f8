from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lorgnette import SamplingParams
from lorgnette.engine.detokenizer import Detokenizer
from lorgnette.engine.stopping import StopStrings


def byte_level():
    """Single bytes, and tokens that begin and end inside a character."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    han = split.pre_tokenize_str("文")[0][0]
    pieces = [
        han[0],
        han[1:],
        han[1:] + han[0],
        "ab",
        "abc",
        *sorted(set(split.alphabet()) - {han[0]}),
    ]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = split
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<cell>"])
    return tokenizer


BYTES = byte_level()
END, CELL = BYTES.encode("<end><cell>").ids
PROPERTY = settings(deadline=None, derandomize=True, max_examples=200)


def stream(tokens, tokenizer=BYTES, prompt=(), **options):
    """The text after each token and after the end, and the stop string met."""
    params = SamplingParams(**options)
    stop_strings = StopStrings(params.stop)
    detokenizer = Detokenizer(tokenizer, params, prompt, frozenset([CELL]), stop_strings)
    texts = []
    stop = None
    for token in tokens:
        stop = detokenizer.push(token)
        if stop:
            break
        texts.append(detokenizer.text)
    detokenizer.close()
    return [*texts, detokenizer.text], stop


@PROPERTY
@given(
    st.lists(st.integers(0, 4) | st.integers(0, CELL + 2) | st.just(END), max_size=60),
    st.booleans(),
)
def test_any_tokens_give_the_one_shot_text(tokens, skip):
    texts, _ = stream(tokens, prompt=[3, 0], skip_special_tokens=skip)
    assert texts[-1] == BYTES.decode(tokens, skip_special_tokens=skip)
    assert all(texts[-1].startswith(text) for text in texts)


def test_characters_are_never_split():
    texts, _ = stream(BYTES.encode("é文👩").ids)
    assert list(dict.fromkeys(texts)) == ["", "é", "é文", "é文👩"]


def test_text_flows_through_tokens_that_all_end_inside_a_character():
    texts, _ = stream([0, *[2] * 100, 1])
    assert texts[-1] == "文" * 101
    assert len(texts[50]) > 40


@PROPERTY
@given(
    st.lists(st.sampled_from([3, 4, *BYTES.encode("abc ").ids]), max_size=20),
    st.lists(st.text("abc ", min_size=1, max_size=5), min_size=1, max_size=3),
    st.booleans(),
)
def test_the_text_ends_at_the_first_stop_string_and_never_shows_part_of_it(tokens, stops, include):
    whole = BYTES.decode(tokens)
    starts = {stop: whole.find(stop) for stop in stops if stop in whole}
    hits = [(start + len(stop), start, stop) for stop, start in starts.items()]
    end, start, expected = min(hits, default=(None, None, None))
    texts, stop = stream(tokens, stop=stops, include_stop_str_in_output=include)
    assert (texts[-1], stop) == (whole[: end if include else start], expected)
    assert all(texts[-1].startswith(text) for text in texts)


def test_only_what_may_begin_a_stop_string_is_held_back():
    assert stream(BYTES.encode("xabx").ids, stop="abcdef")[0] == ["x", "x", "x", "xabx", "xabx"]


def test_markup_stays_unless_the_caller_decides():
    for skip, expected in [(None, "<cell>ab"), (True, "ab"), (False, "<cell>ab<end>")]:
        texts, _ = stream([CELL, 3, END], skip_special_tokens=skip)
        assert texts[-1] == expected


def test_sentencepiece_keeps_its_spaces_and_bytes():
    pieces = ["▁a", "▁b", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(
        models.BPE({piece: token for token, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    assert stream([1, 2, 3, 2, 3, 0], tokenizer, prompt=[0])[0][-1] == " béé a"


def test_spaces_between_special_tokens():
    tokenizer = Tokenizer(models.WordLevel({"a": 0}))
    tokenizer.add_special_tokens(["<x>"])
    for spaces, expected in [(True, "a <x> <x>"), (False, "a <x><x>")]:
        texts, _ = stream(
            [0, 1, 1], tokenizer, skip_special_tokens=False, spaces_between_special_tokens=spaces
        )
        assert texts[-1] == expected
