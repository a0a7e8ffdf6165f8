"""Small H2OVL and InternVL checkpoints. transformers has a class for the -hf layout; the original is assembled here."""

import json
from functools import partial

import torch
import transformers
from safetensors.torch import save_model
from torch import nn
from torch.nn import functional

from tiny import DECODER, make_tokenizer, randomize, token_settings

TILE, PATCH, ROWS = 32, 8, 4
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TOWER = {
    "hidden_size": 64,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
SPECIAL = ["<img>", "</img>", "<IMG_CONTEXT>", "<|im_start|>", "<|im_end|>", "<video>", "</s>"]
HF_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{{ '<IMG_CONTEXT>\n' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def decoder_config(kind, tokenizer):
    settings = (
        DECODER
        | token_settings(tokenizer)
        | {"max_position_embeddings": 2048, "tie_word_embeddings": False}
    )
    if kind == "mistral":
        settings["sliding_window"] = None
    config = transformers.AutoConfig.for_model(kind, **settings)
    config.architectures = [f"{kind.capitalize()}ForCausalLM"]
    return config


def image_processor(most):
    return transformers.GotOcr2ImageProcessorPil(
        size={"height": TILE, "width": TILE}, max_patches=most, image_mean=MEAN, image_std=STD
    )


class Checkpoint:
    def tiles(self, inputs):
        pixels = inputs["pixel_values"].permute(0, 2, 3, 1) * torch.tensor(STD) + torch.tensor(MEAN)
        return list((pixels * 255).round().byte().numpy())

    def logits(self, model, inputs, continuation):
        ids = torch.cat(
            [inputs["input_ids"], torch.tensor([continuation[:-1]], dtype=torch.long)], dim=1
        )
        return model(input_ids=ids, pixel_values=inputs.get("pixel_values")).logits[
            0, -len(continuation) :
        ]


class StillProcessor(transformers.InternVLProcessor):
    """Without a video processor, which would need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


class Converted(Checkpoint):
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
            image_seq_length=ROWS,
            tie_word_embeddings=False,
        )
        self.model = randomize(transformers.InternVLForConditionalGeneration(config))
        self.model.save_pretrained(folder)
        saved = json.loads((folder / "config.json").read_text())
        for part in saved, saved["text_config"]:  # as published, though the head is its own
            part.pop("tie_word_embeddings", None)
        (folder / "config.json").write_text(json.dumps(saved))
        images = image_processor(12)
        images.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(HF_TEMPLATE)
        self.processor = StillProcessor(
            images, tokenizer, image_seq_length=ROWS, chat_template=HF_TEMPLATE
        )

    def inputs(self, text, images):
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        prompt = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        return dict(self.processor(text=prompt, images=list(images) or None, return_tensors="pt"))


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        norm = partial(
            nn.LayerNorm if config["norm_type"] == "layer_norm" else nn.RMSNorm, width, eps=1e-6
        )
        self.heads, self.norm1, self.norm2 = config["num_attention_heads"], norm(), norm()
        self.ls1, self.ls2 = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width, config["qkv_bias"])})
        self.attn["proj"] = nn.Linear(width, width)
        for name in "q_norm", "k_norm":
            self.attn[name] = (
                nn.RMSNorm(width, eps=1e-6) if config["qk_normalization"] else nn.Identity()
            )
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})

    def forward(self, x):
        q, k, v = self.attn.qkv(self.norm1(x)).chunk(3, dim=-1)
        heads = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for t in (self.attn.q_norm(q), self.attn.k_norm(k), v)
        )
        x = x + self.ls1 * self.attn.proj(
            functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )
        return x + self.ls2 * self.mlp.fc2(functional.gelu(self.mlp.fc1(self.norm2(x))))


class ChatModel(nn.Module):
    """The network under its authors' names."""

    def __init__(self, settings, decoder, context_id):
        super().__init__()
        self.settings, self.context_id = settings, context_id
        tower, out = settings["vision_config"], decoder.hidden_size
        width, self.side = tower["hidden_size"], tower["image_size"] // PATCH
        embeddings = nn.ModuleDict({"patch_embedding": nn.Conv2d(3, width, PATCH, PATCH)})
        embeddings.class_embedding = nn.Parameter(torch.zeros(1, 1, width))
        embeddings.position_embedding = nn.Parameter(torch.zeros(1, self.side**2 + 1, width))
        layers = nn.ModuleList(Layer(tower) for _ in range(tower["num_hidden_layers"]))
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
        grid = (
            embeddings.position_embedding[:, 1:]
            .unflatten(1, (self.side, self.side))
            .permute(0, 3, 1, 2)
        )
        x = x + functional.interpolate(grid, x.shape[2:], mode="bicubic", align_corners=False)
        first = (embeddings.class_embedding + embeddings.position_embedding[:, :1]).expand(
            len(x), -1, -1
        )
        states = [torch.cat([first, x.flatten(2).transpose(1, 2)], dim=1)]
        for layer in self.vision_model.encoder.layers:
            states.append(layer(states[-1]))
        x = states[self.settings["select_layer"]][:, 1:].unflatten(1, x.shape[2:])
        x = transformers.InternVLModel.pixel_shuffle(None, x)
        return self.mlp1(x.transpose(1, 2) if self.settings["ps_version"] == "v1" else x).flatten(
            0, 2
        )

    def forward(self, input_ids, pixel_values=None):
        x = self.language_model.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            x[input_ids == self.context_id] = self.features(pixel_values)
        return self.language_model(inputs_embeds=x, use_cache=False)


class Original(Checkpoint):
    def __init__(self, folder, kind="llama", tower=None, **changes):
        self.folder, self.h2ovl = folder, kind != "qwen2"
        self.targets = {
            "tower": r"vision_model.*\.(qkv|proj|fc\d|patch_embedding)",
            "connector": r"mlp1\.[13]",
            "language model": r"language_model.*_proj",
        }
        # The configs name an end token that does not end a turn, and the tokenizer's template is not the one in use.
        self.tokenizer = make_tokenizer(SPECIAL, eos_token="</s>")
        decoder = decoder_config(kind, self.tokenizer)
        vision = {
            "model_type": "intern_vit_6b",
            "image_size": TILE,
            "patch_size": PATCH,
            "hidden_act": "gelu",
        }
        vision |= {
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
        self.model = randomize(
            ChatModel(self.config, decoder, self.tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"))
        )
        save_model(self.model, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        self.tokenizer.save_pretrained(folder)

    def inputs(self, text, images):
        cut = self._msac if self.config.get("use_msac") and len(images) == 1 else self._tiled
        pixels = [cut(image) for image in images]
        text = (
            "".join(f"<img>{'<IMG_CONTEXT>' * ROWS * len(tiles)}</img>\n" for tiles in pixels)
            + text
        )
        if self.h2ovl:
            prompt = f"<|prompt|>{text}<|end|><|answer|>"
        else:
            prompt = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        inputs = {
            "input_ids": torch.tensor([self.tokenizer.encode(prompt, add_special_tokens=False)])
        }
        return inputs | ({"pixel_values": torch.cat(pixels)} if images else {})

    def _tiled(self, image, crop=True):
        processor = image_processor(self.config["max_dynamic_patch"])
        return processor(image, crop_to_patches=crop, return_tensors="pt")["pixel_values"]

    def _msac(self, image):
        """A second, unaligned grid comes before the usual tiles, whose last is the thumbnail."""
        most, (width, height) = self.config["max_dynamic_patch"], image.size
        grids = [(c, r) for c in range(1, most + 1) for r in range(1, most + 1) if c * r <= most]

        def nearest(grids):
            def rank(grid):
                count = grid[0] * grid[1]
                return abs(
                    width / height - grid[0] / grid[1]
                ), -count if 2 * width * height > TILE**2 * count else count

            return min(grids, key=rank, default=(0, 0))

        first = nearest(grids)
        columns, rows = nearest(
            [(c, r) for c, r in grids if c * r >= 3 and first[0] % c and first[1] % r]
        )
        boxes = [
            (c * TILE, r * TILE, (c + 1) * TILE, (r + 1) * TILE)
            for r in range(rows)
            for c in range(columns)
        ]
        crops = [image.resize((columns * TILE, rows * TILE)).crop(box) for box in boxes]
        return torch.cat([*(self._tiled(crop, crop=False) for crop in crops), self._tiled(image)])


LARGE = {"norm_type": "rms_norm", "qkv_bias": False, "qk_normalization": True, "image_size": 48}
CASES = {
    "h2ovl-llama": Original,
    "h2ovl-mistral-msac": partial(
        Original, kind="mistral", use_msac=True, ps_version="v1", select_layer=-2
    ),
    "internvl": partial(Original, kind="qwen2"),
    "internvl-6b": partial(Original, kind="qwen2", tower=LARGE),
    "internvl-hf": partial(Converted, attention_bias=True),
    "internvl-hf-6b": partial(
        Converted, norm_type="rms_norm", use_qk_norm=True, use_mean_pooling=False
    ),
}
