"""Small Ovis checkpoints.

transformers has a class for the -hf layout. The original layout's model is assembled here.
"""

import json
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from oracle import chat_prompt, with_continuation
from tiny import DECODER, make_tokenizer, randomize, token_settings

WORDS = 72
STRIDE = 2
TILE, START, GRID, COLUMN, ROW, END = range(-300, -306, -1)  # the authors' ids
CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 14,
}
DECODER_TARGETS = r"\.layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj"


@dataclass(frozen=True)
class Formatter:
    name: str
    prompt: str  # around one user message
    strips: bool  # whether it strips a message of spaces
    # The special tokens. The first three end a text, end a message, and stand for an image's row.
    special: tuple[str, ...]


FORMATTERS = {
    "gemma2": Formatter(
        "GemmaConversationFormatter",
        "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
        True,
        ("<eos>", "<end_of_turn>", "<unused0>", "<bos>", "<start_of_turn>"),
    ),
    "llama": Formatter(
        "Llama3ConversationFormatter",
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
        "You are a helpful and honest multimodal assistant.<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        True,
        (
            "<|end_of_text|>",
            "<|eot_id|>",
            "<|reserved_special_token_0|>",
            "<|begin_of_text|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
        ),
    ),
    "qwen2": Formatter(
        "QwenConversationFormatter",
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        False,
        ("<|endoftext|>", "<|im_end|>", "<|image_pad|>", "<|im_start|>"),
    ),
}
DECODERS = {
    "gemma2": {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 24,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 8.0,
    },
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"tie_word_embeddings": False},
}


def holder(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


class SiglipBackbone(nn.Module):
    """Five patches a side, and six pixels to spare as in the real one."""

    config = TOWER | {"model_type": "siglip_vision_model", "image_size": 76}

    def __init__(self):
        super().__init__()
        self.vision_model = transformers.SiglipVisionModel(
            transformers.SiglipVisionConfig(**TOWER, image_size=76)
        )

    def forward(self, pixels):
        return self.vision_model.encoder(self.vision_model.embeddings(pixels)).last_hidden_state


class AimBackbone(nn.Module):
    config = TOWER | {"model_type": "aimv2", "image_size": 56, "qkv_bias": False, "use_bias": False}

    def __init__(self):
        super().__init__()
        width = TOWER["hidden_size"]
        inner = TOWER["intermediate_size"]
        norm = partial(nn.RMSNorm, width, 1e-5)
        linear = partial(nn.Linear, bias=False)
        patchifier = holder(proj=nn.Conv2d(3, width, 14, 14), norm=norm())
        self.preprocessor = holder(
            patchifier=patchifier, pos_embed=nn.Parameter(torch.zeros(1, 16, width))
        )
        blocks = (
            holder(
                norm_1=norm(),
                attn=holder(qkv=linear(width, 3 * width), proj=linear(width, width)),
                norm_2=norm(),
                mlp=holder(
                    fc1=linear(width, inner), fc2=linear(inner, width), fc3=linear(width, inner)
                ),
            )
            for _ in range(TOWER["num_hidden_layers"])
        )
        self.trunk = holder(blocks=nn.ModuleList(blocks), post_trunk_norm=norm())

    def forward(self, pixels):
        patchifier = self.preprocessor.patchifier
        x = patchifier.norm(patchifier.proj(pixels).flatten(2).mT) + self.preprocessor.pos_embed
        for block in self.trunk.blocks:
            qkv = block.attn.qkv(block.norm_1(x))
            qkv = qkv.unflatten(2, (3, TOWER["num_attention_heads"], -1))
            mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            x = x + block.attn.proj(mixed.transpose(1, 2).flatten(2))
            normed = block.norm_2(x)
            x = x + block.mlp.fc2(functional.silu(block.mlp.fc1(normed)) * block.mlp.fc3(normed))
        return x


class Table(nn.Embedding):
    def forward(self, probabilities):
        return probabilities @ self.weight


class OriginalModel(nn.Module):
    def __init__(self, config, backbone):
        super().__init__()
        self.llm = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager"
        )
        head = nn.Linear(TOWER["hidden_size"] * STRIDE**2, WORDS - 5, bias=False)
        self.visual_tokenizer = holder(
            backbone=backbone, head=nn.Sequential(head, nn.LayerNorm(WORDS - 5))
        )
        self.vte = Table(WORDS, config.hidden_size)

    def forward(self, ids, pixels):
        """`ids` hold the authors' negative ids, with one for each row of a tile."""
        rows = self.llm.get_input_embeddings()(ids.clamp(min=0))
        if pixels is not None:
            gain = rows.shape[1] ** 0.5 if self.llm.config.model_type == "gemma2" else 1
            features = self.visual_tokenizer.backbone(pixels)
            side = round(features.shape[1] ** 0.5)
            even_side = side + side % 2
            grid = features.new_zeros(len(pixels), even_side, even_side, features.shape[2])
            grid[:, :side, :side] = features.unflatten(1, (side, side))
            corners = [grid[:, y::2, x::2] for y in (0, 1) for x in (0, 1)]
            squares = torch.cat(corners, dim=3).flatten(0, 2)
            probabilities = self.visual_tokenizer.head(squares).softmax(1)
            rows[ids == TILE] = gain * self.vte(functional.pad(probabilities, (0, 5)))
            for word, indicator in enumerate((START, GRID, COLUMN, ROW, END), WORDS - 5):
                rows[ids == indicator] = gain * self.vte(torch.eye(WORDS)[word])
        return self.llm(inputs_embeds=rows[None], use_cache=False).logits[0]


def boxes(width, height, rows, columns):
    cell_width = width // columns
    cell_height = height // rows
    cells = []
    for row in range(rows):
        for column in range(columns):
            right = width if column == columns - 1 else (column + 1) * cell_width
            bottom = height if row == rows - 1 else (row + 1) * cell_height
            cells.append((column * cell_width, row * cell_height, right, bottom))
    return cells


def best_grid(width, height, side):
    """The rows and columns that the authors choose for tiles of `side` pixels."""
    ranked = []
    for rows, columns in product(range(1, 10), repeat=2):
        cells = rows * columns
        if cells > 9:
            continue
        covered = 0
        for left, top, right, bottom in boxes(width, height, rows, columns):
            long = max(right - left, bottom - top)
            short = min(right - left, bottom - top)
            covered += long * short if long <= side else short / long * side * side
        ratio = covered / (width * height)
        rank = (0, cells, -ratio) if ratio > 0.9 else (1, -ratio, cells)
        ranked.append((rank, rows, columns))
    _, rows, columns = min(ranked)
    return rows, columns


def sharpen(head_norm, table):
    """Nearly uniform probabilities would give every patch the table's mean row."""
    with torch.no_grad():
        head_norm.weight.mul_(3)
        table.weight.mul_(4)


def flip_half_the_final_norm(decoder):
    """Without these flipped signs, a tied head would only repeat the last token."""
    weight = decoder.norm.weight.data
    if decoder.config.model_type == "gemma2":  # whose norms scale by 1 + weight
        weight[::2] = -2 - weight[::2]
    else:
        weight[::2] *= -1


class OriginalOvis:
    def __init__(self, kind, folder):
        self.folder = folder
        self.formatter = FORMATTERS[kind]
        # The tokenizer's own template is not the authors' format, and must not be used.
        self.tokenizer = make_tokenizer(self.formatter.special, eos_token=self.formatter.special[0])
        settings = DECODER | token_settings(self.tokenizer) | DECODERS[kind]
        settings["max_position_embeddings"] = 4096
        decoder = transformers.AutoConfig.for_model(kind, **settings)
        backbone = AimBackbone() if kind == "qwen2" else SiglipBackbone()
        model = randomize(OriginalModel(decoder, backbone))
        sharpen(model.visual_tokenizer.head[1], model.vte)
        flip_half_the_final_norm(model.llm.model)
        self.model = model
        side = backbone.config["image_size"]
        self.side = side
        if kind == "qwen2":
            self.pixels = CLIP | {
                "size": {"shortest_edge": side},
                "crop_size": {"height": side, "width": side},
            }
            tower = r"trunk\.blocks\.\d+\.(attn\.(qkv|proj)|mlp\.fc\d)"
        else:
            self.pixels = {
                "image_mean": [0.5] * 3,
                "image_std": [0.5] * 3,
                "size": {"height": side, "width": side},
            }
            tower = r"vision_model\.encoder\.layers\.\d+\.(self_attn\.\w+_proj|mlp\.fc\d)"
        self.targets = {
            "tower": rf"visual_tokenizer\.backbone\.{tower}",
            "connector": r"visual_tokenizer\.head\.0",
            "language model": rf"llm\.model{DECODER_TARGETS}",
        }
        config = {
            "architectures": ["Ovis"],
            "model_type": "ovis",
            "conversation_formatter_class": self.formatter.name,
            "disable_tie_weight": False,
            "hidden_size": decoder.hidden_size,
            "multimodal_max_length": 2048,
            "llm_config": decoder.to_dict(),
            "visual_tokenizer_config": {
                "model_type": f"{'aimv2' if kind == 'qwen2' else 'siglip'}_visual_tokenizer",
                "backbone_config": backbone.config,
                "depths": None,
                "hidden_stride": STRIDE,
                "tokenize_function": "softmax",
                "use_indicators": False,
                "vocab_size": WORDS,
            },
        }
        self.tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "preprocessor_config.json").write_text(json.dumps(self.pixels | {"resample": 3}))
        tensors = {name: weight.detach() for name, weight in model.named_parameters()}
        save_file(tensors, folder / "model.safetensors")

    def inputs(self, text, images=()):
        query = "<image>\n" * len(images) + text
        if self.formatter.strips:
            query = query.strip()
        pieces = self.formatter.prompt.format(query).split("<image>")
        ids, *texts = [self.tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]
        tokens_per_side = (self.side // 14 + 1) // 2
        tile = [TILE] * tokens_per_side**2
        crops = []
        for image, text_after in zip(images, texts, strict=True):
            ids += [START, *tile, GRID]
            crops.append(self._fit(image))
            rows, columns = best_grid(*image.size, self.side)
            cells = boxes(*image.size, rows, columns) if rows * columns > 1 else []
            for number, box in enumerate(cells, start=1):
                ids += tile
                if number < len(cells):
                    ids.append(ROW if number % columns == 0 else COLUMN)
                crops.append(self._fit(image.crop(box)))
            ids += [END, *text_after]
        ids = torch.tensor(ids)
        filler = self.tokenizer.convert_tokens_to_ids(self.formatter.special[2])
        pixels = torch.stack([self._canvas(crop) for crop in crops]) if crops else None
        return {
            "input_ids": ids.where(ids >= 0, filler)[None],
            "ids": ids,
            "crops": crops,
            "pixels": pixels,
        }

    def _fit(self, crop):
        short = max(1, int(min(crop.size) / max(crop.size) * self.side))
        size = (self.side, short) if crop.width > crop.height else (short, self.side)
        return np.array(crop.convert("RGB").resize(size, Image.Resampling.BICUBIC))

    def _canvas(self, crop):
        canvas = torch.zeros(self.side, self.side, 3)
        height, width, _ = crop.shape
        top = (self.side - height) // 2
        left = (self.side - width) // 2
        normalized = (crop / 255 - self.pixels["image_mean"]) / self.pixels["image_std"]
        canvas[top : top + height, left : left + width] = torch.from_numpy(normalized)
        return canvas.permute(2, 0, 1)

    def tiles(self, inputs):
        return inputs["crops"]

    @torch.no_grad()
    def logits(self, model, inputs, continuation):
        ids = torch.tensor([*inputs["ids"].tolist(), *continuation[:-1]])
        return model(ids, inputs["pixels"])[-len(continuation) :]


class HfOvis:
    """The -hf layout, with transformers' own model and processor."""

    template = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}"
        "{{ '<image>\n' if part.type == 'image' else part.text }}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )

    def __init__(self, folder):
        self.folder = folder
        self.targets = {
            "tower": r"model\.vision_tower\.transformer\.encoder\..*\.(attention|ffn)\.\w+_proj",
            "connector": r"model\.vision_tower\.head_linear",
            "language model": rf"model\.language_model{DECODER_TARGETS}",
        }
        marks = [f"<IMG_{name}>" for name in ("ATOM", "START", "GRID", "COL", "ROW", "END")]
        tokenizer = make_tokenizer(
            [*FORMATTERS["qwen2"].special, *marks], self.template, eos_token="<|im_end|>"
        )
        atom, *indicators = tokenizer.convert_tokens_to_ids(marks)
        decoder = DECODER | token_settings(tokenizer)
        decoder |= {"max_position_embeddings": 2048, "tie_word_embeddings": True}
        config = transformers.Ovis2Config(
            vision_config=TOWER | {"image_size": 56, "hidden_stride": STRIDE, "vocab_size": WORDS},
            text_config={"model_type": "qwen2", **decoder},
            image_token_id=atom,
            visual_indicator_token_ids=indicators,
            vocab_size=len(tokenizer),
            hidden_size=decoder["hidden_size"],
        )
        # The seed must give greedy answers that differ by image and hold no indicator token, since
        # `logits` would take an indicator that the model wrote for a part of the image.
        self.model = randomize(transformers.Ovis2ForConditionalGeneration(config), seed=2)
        sharpen(self.model.model.vision_tower.head_norm, self.model.model.visual_embeddings_table)
        flip_half_the_final_norm(self.model.model.language_model)
        self.model.save_pretrained(folder)
        images = transformers.Ovis2ImageProcessorPil(
            size={"height": 56, "width": 56}, crop_to_patches=True, **CLIP
        )
        self.processor = transformers.Ovis2Processor(
            images, tokenizer, self.template, image_seq_length=4
        )
        self.processor.save_pretrained(folder)

    def inputs(self, text, images=()):
        prompt = chat_prompt(self.processor, text, images)
        return dict(self.processor(text=prompt, images=list(images) or None, return_tensors="pt"))

    def tiles(self, inputs):
        normalized = inputs["pixel_values"].permute(0, 2, 3, 1).numpy()
        pixels = (normalized * CLIP["image_std"] + CLIP["image_mean"]) * 255
        return list(pixels.round().astype(np.uint8))

    @torch.no_grad()
    def logits(self, model, inputs, continuation):
        ids = with_continuation(inputs["input_ids"], continuation)
        output = model(input_ids=ids, pixel_values=inputs.get("pixel_values"), use_cache=False)
        return output.logits[0, -len(continuation) :]


CASES = {
    "ovis1.6-gemma2": partial(OriginalOvis, "gemma2"),
    "ovis1.6-llama": partial(OriginalOvis, "llama"),
    "ovis2": partial(OriginalOvis, "qwen2"),
    "ovis2-hf": HfOvis,
}
