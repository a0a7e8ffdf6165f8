"""Small H2OVL and InternVL checkpoints.

transformers has a class for the -hf layout. The original layout's model is assembled here.
"""

import json
from functools import partial

import torch
import transformers
from safetensors.torch import save_model
from torch import nn
from torch.nn import functional

from oracle import chat_prompt, with_continuation
from tiny import DECODER, make_tokenizer, randomize, token_settings

TILE = 32
PATCH = 8
TOKENS_PER_TILE = 4
MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
SYSTEM = (
    "你是书生·万象，英文名是InternVL，"
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
SPECIAL = ["<img>", "</img>", "<IMG_CONTEXT>", "<|im_start|>", "<|im_end|>", "<video>", "</s>"]
HF_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}"
    "{{ '<IMG_CONTEXT>\n' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def decoder_config(kind, tokenizer):
    settings = DECODER | token_settings(tokenizer)
    settings |= {"max_position_embeddings": 2048, "tie_word_embeddings": False}
    if kind == "mistral":
        settings["sliding_window"] = None
    config = transformers.AutoConfig.for_model(kind, **settings)
    config.architectures = [f"{kind.capitalize()}ForCausalLM"]
    return config


def image_processor(max_tiles):
    return transformers.GotOcr2ImageProcessorPil(
        size={"height": TILE, "width": TILE}, max_patches=max_tiles, image_mean=MEAN, image_std=STD
    )


class InternVLReference:
    def tiles(self, inputs):
        pixels = inputs["pixel_values"].permute(0, 2, 3, 1) * torch.tensor(STD) + torch.tensor(MEAN)
        return list((pixels * 255).round().byte().numpy())

    def logits(self, model, inputs, continuation):
        ids = with_continuation(inputs["input_ids"], continuation)
        output = model(input_ids=ids, pixel_values=inputs.get("pixel_values"))
        return output.logits[0, -len(continuation) :]


class StillProcessor(transformers.InternVLProcessor):
    """Without a video processor, which would need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


class HfInternVL(InternVLReference):
    """The -hf layout."""

    def __init__(self, folder, **tower):
        self.folder = folder
        self.targets = {
            "tower": r".*vision_tower.*\.([qkv]_proj|projection_layer|fc\d|projection)",
            "connector": r".*multi_modal_projector\.linear_\d",
            "language model": r".*language_model.*_proj",
        }
        names = {
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "context_image_token": "<IMG_CONTEXT>",
        }
        tokenizer = make_tokenizer(
            SPECIAL, None, eos_token="<|im_end|>", video_token="<video>", **names
        )
        config = transformers.InternVLConfig(
            vision_config=TOWER | {"image_size": [TILE] * 2, "patch_size": [PATCH] * 2} | tower,
            text_config=decoder_config("qwen2", tokenizer),
            image_token_id=tokenizer.context_image_token_id,
            image_seq_length=TOKENS_PER_TILE,
            tie_word_embeddings=False,
        )
        self.model = randomize(transformers.InternVLForConditionalGeneration(config))
        self.model.save_pretrained(folder)
        saved = json.loads((folder / "config.json").read_text())
        # The published configs leave this setting out, although their head is not tied.
        for part in saved, saved["text_config"]:
            part.pop("tie_word_embeddings", None)
        (folder / "config.json").write_text(json.dumps(saved))
        images = image_processor(12)
        images.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(HF_TEMPLATE)
        self.processor = StillProcessor(
            images, tokenizer, image_seq_length=TOKENS_PER_TILE, chat_template=HF_TEMPLATE
        )

    def inputs(self, text, images):
        prompt = chat_prompt(self.processor, text, images)
        return dict(self.processor(text=prompt, images=list(images) or None, return_tensors="pt"))


class InternViTLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config["hidden_size"]
        inner = config["intermediate_size"]
        norm_class = nn.LayerNorm if config["norm_type"] == "layer_norm" else nn.RMSNorm
        self.heads = config["num_attention_heads"]
        self.norm1 = norm_class(width, eps=1e-6)
        self.norm2 = norm_class(width, eps=1e-6)
        self.ls1 = nn.Parameter(torch.ones(width))
        self.ls2 = nn.Parameter(torch.ones(width))
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width, config["qkv_bias"])})
        self.attn["proj"] = nn.Linear(width, width)
        for name in "q_norm", "k_norm":
            if config["qk_normalization"]:
                self.attn[name] = nn.RMSNorm(width, eps=1e-6)
            else:
                self.attn[name] = nn.Identity()
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})

    def forward(self, x):
        q, k, v = self.attn.qkv(self.norm1(x)).chunk(3, dim=-1)
        q = self._split_heads(self.attn.q_norm(q))
        k = self._split_heads(self.attn.k_norm(k))
        v = self._split_heads(v)
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + self.ls1 * self.attn.proj(attended)
        activated = functional.gelu(self.mlp.fc1(self.norm2(x)))
        return x + self.ls2 * self.mlp.fc2(activated)

    def _split_heads(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)


class ChatModel(nn.Module):
    """The network under its authors' names."""

    def __init__(self, settings, decoder, context_id):
        super().__init__()
        self.settings = settings
        self.context_id = context_id
        tower = settings["vision_config"]
        width = tower["hidden_size"]
        out = decoder.hidden_size
        self.side = tower["image_size"] // PATCH
        embeddings = nn.ModuleDict({"patch_embedding": nn.Conv2d(3, width, PATCH, PATCH)})
        embeddings.class_embedding = nn.Parameter(torch.zeros(1, 1, width))
        embeddings.position_embedding = nn.Parameter(torch.zeros(1, self.side**2 + 1, width))
        layers = nn.ModuleList(InternViTLayer(tower) for _ in range(tower["num_hidden_layers"]))
        self.vision_model = nn.ModuleDict(
            {"embeddings": embeddings, "encoder": nn.ModuleDict({"layers": layers})}
        )
        self.mlp1 = nn.Sequential(
            nn.LayerNorm(4 * width), nn.Linear(4 * width, out), nn.GELU(), nn.Linear(out, out)
        )
        self.language_model = transformers.AutoModelForCausalLM.from_config(decoder)

    def features(self, pixels):
        embeddings = self.vision_model.embeddings
        x = embeddings.patch_embedding(pixels)
        grid_shape = x.shape[2:]
        positions = embeddings.position_embedding[:, 1:].unflatten(1, (self.side, self.side))
        positions = positions.permute(0, 3, 1, 2)
        x = x + functional.interpolate(positions, grid_shape, mode="bicubic", align_corners=False)
        class_token = embeddings.class_embedding + embeddings.position_embedding[:, :1]
        x = torch.cat([class_token.expand(len(x), -1, -1), x.flatten(2).transpose(1, 2)], dim=1)

        hidden_states = [x]
        for layer in self.vision_model.encoder.layers:
            hidden_states.append(layer(hidden_states[-1]))
        x = hidden_states[self.settings["select_layer"]][:, 1:].unflatten(1, grid_shape)
        x = transformers.InternVLModel.pixel_shuffle(None, x)
        if self.settings["ps_version"] == "v1":
            x = x.transpose(1, 2)
        return self.mlp1(x).flatten(0, 2)

    def forward(self, input_ids, pixel_values=None):
        x = self.language_model.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            x[input_ids == self.context_id] = self.features(pixel_values)
        return self.language_model(inputs_embeds=x, use_cache=False)


class OriginalInternVL(InternVLReference):
    def __init__(self, folder, kind="llama", tower=None, **changes):
        self.folder = folder
        self.h2ovl = kind != "qwen2"
        self.targets = {
            "tower": r"vision_model.*\.(qkv|proj|fc\d|patch_embedding)",
            "connector": r"mlp1\.[13]",
            "language model": r"language_model.*_proj",
        }
        # As published, the configs name an end token that does not end an answer, and the
        # tokenizer's template is not the one that the authors use.
        self.tokenizer = make_tokenizer(SPECIAL, eos_token="</s>")
        decoder = decoder_config(kind, self.tokenizer)
        vision = {
            "model_type": "intern_vit_6b",
            "image_size": TILE,
            "patch_size": PATCH,
            "hidden_act": "gelu",
            "norm_type": "layer_norm",
            "qkv_bias": True,
            "qk_normalization": False,
            "layer_norm_eps": 1e-6,
        }
        self.config = {
            "architectures": ["H2OVLChatModel" if self.h2ovl else "InternVLChatModel"],
            "model_type": "h2ovl_chat" if self.h2ovl else "internvl_chat",
            "template": "h2ogpt2" if self.h2ovl else "internvl2_5",
            "llm_config": decoder.to_dict(),
            "vision_config": TOWER | vision | (tower or {}),
            "force_image_size": TILE,
            "downsample_ratio": 0.5,
            "select_layer": -1,
            "ps_version": "v2",
            "dynamic_image_size": True,
            "use_thumbnail": True,
            "min_dynamic_patch": 1,
            "max_dynamic_patch": 6 if self.h2ovl else 12,
        } | changes
        context_id = self.tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")
        self.model = randomize(ChatModel(self.config, decoder, context_id))
        save_model(self.model, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        self.tokenizer.save_pretrained(folder)

    def inputs(self, text, images):
        if self.config.get("use_msac") and len(images) == 1:
            pixels = [self._msac(images[0])]
        else:
            pixels = [self._tiled(image) for image in images]
        query = ""
        for tiles in pixels:
            context = "<IMG_CONTEXT>" * TOKENS_PER_TILE * len(tiles)
            query += f"<img>{context}</img>\n"
        query += text
        if self.h2ovl:
            prompt = f"<|prompt|>{query}<|end|><|answer|>"
        else:
            prompt = (
                f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"
                f"<|im_start|>user\n{query}<|im_end|>\n<|im_start|>assistant\n"
            )
        ids = self.tokenizer.encode(prompt, add_special_tokens=False)
        inputs = {"input_ids": torch.tensor([ids])}
        if images:
            inputs["pixel_values"] = torch.cat(pixels)
        return inputs

    def _tiled(self, image, crop=True):
        processor = image_processor(self.config["max_dynamic_patch"])
        return processor(image, crop_to_patches=crop, return_tensors="pt")["pixel_values"]

    def _msac(self, image):
        """A second, unaligned grid comes before the usual tiles, whose last is the thumbnail."""
        max_tiles = self.config["max_dynamic_patch"]
        counts = range(1, max_tiles + 1)
        grids = [(c, r) for c in counts for r in counts if c * r <= max_tiles]

        def rank(grid):
            columns, rows = grid
            num_tiles = columns * rows
            distance = abs(image.width / image.height - columns / rows)
            fills_over_half = 2 * image.width * image.height > TILE**2 * num_tiles
            return distance, -num_tiles if fills_over_half else num_tiles

        usual_columns, usual_rows = min(grids, key=rank)
        unaligned = [
            (c, r) for c, r in grids if c * r >= 3 and usual_columns % c and usual_rows % r
        ]
        columns, rows = min(unaligned, key=rank, default=(0, 0))
        tiles = []
        for top in range(0, rows * TILE, TILE):
            for left in range(0, columns * TILE, TILE):
                resized = image.resize((columns * TILE, rows * TILE))
                crop = resized.crop((left, top, left + TILE, top + TILE))
                tiles.append(self._tiled(crop, crop=False))
        return torch.cat([*tiles, self._tiled(image)])


LARGE = {"norm_type": "rms_norm", "qkv_bias": False, "qk_normalization": True, "image_size": 48}
CASES = {
    "h2ovl-llama": OriginalInternVL,
    "h2ovl-mistral-msac": partial(
        OriginalInternVL, kind="mistral", use_msac=True, ps_version="v1", select_layer=-2
    ),
    "internvl": partial(OriginalInternVL, kind="qwen2"),
    "internvl-6b": partial(OriginalInternVL, kind="qwen2", tower=LARGE),
    "internvl-hf": partial(HfInternVL, attention_bias=True),
    "internvl-hf-6b": partial(
        HfInternVL, norm_type="rms_norm", use_qk_norm=True, use_mean_pooling=False
    ),
}
