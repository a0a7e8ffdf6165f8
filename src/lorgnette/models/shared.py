"""Names, templates and cuts that several families have in common."""

import json

import numpy as np
from PIL.Image import Image

from lorgnette.checkpoints.names import Respelling
from lorgnette.core.prompt import Pixels

DECODER = "model.language_model"
# LLaVA-style classes, in their files and in older transformers; and the decoder trained alone.
DECODER_SPELLINGS: tuple[Respelling, ...] = (
    (r"^(?:language_model|llm)\.lm_head\b", "lm_head"),
    (
        r"^(?:(?:language_model|llm)\.model\.|model\.(?=(?:layers|embed_tokens|norm)\b))",
        f"{DECODER}.",
    ),
    (r"^(?!model\.|lm_head\b)", "model."),
)


def split_qkv(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.{part}_proj" for part in "qkv")


def chat_template(
    turn: str, *, start: str = "", system: str | None = None, assistant: str = "assistant"
) -> str:
    """For families whose authors format prompts in code. `turn` is Jinja in which `role` and `text` are set.

    `system` is the default system message; None means that the model takes none.
    """
    default = json.dumps(
        [{"role": "system", "content": system}] if system else [], ensure_ascii=False
    )
    refusal = "{{ raise_exception('This model takes no system message. Put its text in the first user message.') }}"
    return (
        f"{start}{{% if messages[0].role != 'system' %}}{{% set messages = {default} + messages %}}{{% endif %}}"
        "{% for message in messages %}"
        f"{{% if message.role == 'system' %}}{refusal if system is None else ''}{{% endif %}}"
        f"{{% set role = '{assistant}' if message.role == 'assistant' else message.role %}}"
        f"{{% set text = message.content %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{% set role = '{assistant}' %}}{turn.partition('{{ text')[0]}{{% endif %}}"
    )


CHATML_TURN = "<|im_start|>{{ role }}\n{{ text }}<|im_end|>\n"


def grid_tiles(image: Image, columns: int, rows: int) -> list[Pixels]:
    """Equal tiles, row by row."""
    return [
        tile for line in np.vsplit(np.asarray(image), rows) for tile in np.hsplit(line, columns)
    ]
