"""Small Granite Vision checkpoints of versions 4.0 and 4.1, with transformers as reference."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.granite4_vision.modeling_granite4_vision import (
    Granite4VisionTextDecoderLayer,
)
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

import tiny
from oracle import chat_prompt, continuation_logits

TILE = 32
TAGS = (
    "<chart2code>",
    "<chart2csv>",
    "<chart2summary>",
    "<tables_json>",
    "<tables_html>",
    "<tables_otsl>",
)
# As in the published template, a tag replaces its message, and a plain string is indented.
TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "<|start_of_role|>system<|end_of_role|>Be helpful.<|end_of_text|>\n{% endif %}"
    "{% for message in messages %}{% set turn = namespace(text='') %}"
    "{% if message.content is string %}{% set turn.text = ' ' * 8 + message.content %}{% else %}"
    "{% for part in message.content %}"
    "{% set piece = {'image': '<image>\\n', 'text': part.text}.get(part.type, '') %}"
    "{% set turn.text = turn.text + piece %}"
    "{% endfor %}{% endif %}"
    f"{{% for tag in {list(TAGS)} if tag in turn.text and turn.text.index(tag) >= 0 %}}"
    "{% set turn.text = '<image>\\nDo ' + tag[1:-1] + '.' %}{% endfor %}"
    "<|start_of_role|>{{ message.role }}<|end_of_role|>{{ turn.text }}<|end_of_text|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)


def pinpoints(tile, max_tiles):
    """The height and width of every grid of at most that many tiles."""
    sizes = []
    for rows in range(1, max_tiles + 1):
        for columns in range(1, max_tiles // rows + 1):
            sizes.append([tile * rows, tile * columns])
    return sizes


@dataclass
class GraniteReference:
    folder: Path
    model: torch.nn.Module
    processor: transformers.Granite4VisionProcessor

    @property
    def targets(self):
        return {
            "tower": r".*vision_tower\..*encoder\.layers\..*\.(._proj|out_proj|fc1|fc2)",
            "connector": r".*_projectors\..*\.(attention\.(query|key|value)|dense|out_linear)",
            "language model": r".*language_model\.layers\..*\.(\w+_proj|(in|out)put_linear)",
        }

    def inputs(self, text, images=()):
        prompt = chat_prompt(self.processor, text, images)
        return dict(self.processor(text=prompt, images=list(images) or None, return_tensors="pt"))

    def tiles(self, inputs):
        grids = self.model.config.image_grid_pinpoints
        tiles = []
        for padded, size in zip(inputs["pixel_values"], inputs["image_sizes"], strict=True):
            for tile in padded[: image_size_to_num_patches(size, grids, TILE)]:
                pixels = (tile * 0.5 + 0.5) * 255
                tiles.append(pixels.round().byte().permute(1, 2, 0).numpy())
        return tiles

    def logits(self, model, inputs, continuation):
        return continuation_logits(model, inputs, continuation)


class _SharedMlp(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        fused = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).detach()
        outputs, inputs = fused.shape
        self.input_linear = torch.nn.Linear(inputs, outputs, bias=False)
        self.input_linear.weight.data = fused
        self.output_linear = mlp.down_proj

    def forward(self, x):
        gate, up = self.input_linear(x).chunk(2, dim=-1)
        return self.output_linear(torch.nn.functional.silu(gate) * up)


class _HybridLayer(Granite4VisionTextDecoderLayer):
    """transformers builds 4.1's MLP whatever the config says, so PEFT would never see 4.0's."""

    @property
    def mlp(self):
        return self.shared_mlp


def _as_hybrid(model, config):
    for layer in model.model.language_model.layers:
        layer.shared_mlp = _SharedMlp(layer.mlp)
        del layer.mlp
        layer.__class__ = _HybridLayer
    text = config["text_config"]
    text |= {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * text["num_hidden_layers"],
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": text["intermediate_size"],
        "rope_theta": text.pop("rope_parameters")["rope_theta"],
    }
    config |= {
        "vision_layer_to_llm_layer": config.pop("deepstack_layer_map"),
        "use_checkerboard_sampling": True,
        "checkerboard_stride": 2,
        "checkerboard_vision_layer": config.pop("spatial_vision_layer"),
        "checkerboard_llm_layers": config.pop("spatial_target_layers"),
    }


def save(folder, hybrid=False):
    """Tiles of 32 pixels, each of 2 by 2 windows and 16 tokens; a grid has at most 6 of them."""
    special = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", *TAGS, "<image>"]
    tokenizer = tiny.make_tokenizer(special, TEMPLATE, eos_token="<|end_of_text|>")
    config = transformers.Granite4VisionConfig(
        vision_config={
            "model_type": "siglip_vision_model",
            "hidden_size": 128,
            "intermediate_size": 150,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "image_size": TILE,
            "patch_size": 4,
        },
        text_config={
            **tiny.DECODER,
            **tiny.token_settings(tokenizer),
            "num_hidden_layers": 9,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.15,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        },
        qformer_config={
            "model_type": "blip_2_qformer",
            "num_hidden_layers": 1,
            "intermediate_size": 160,
            "cross_attention_frequency": 1,
        },
        downsample_rate="2/4",
        deepstack_layer_map=[[-4, 3], [-3, 2], [-2, 1], [-1, 0]],
        spatial_vision_layer=-2 if hybrid else -1,
        spatial_target_layers=[4, 5, 6, 7],
        image_grid_pinpoints=pinpoints(TILE, 6),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_select_strategy="full",
        tie_word_embeddings=True,
        architectures=["Granite4VisionForConditionalGeneration"],
    )
    model = tiny.randomize(transformers.Granite4VisionForConditionalGeneration(config))
    # Without these flipped signs, the tied head would only repeat the last token.
    model.model.language_model.norm.weight.data[::2] *= -1
    images = transformers.LlavaNextImageProcessorPil(
        size={"height": TILE, "width": TILE},
        crop_size={"height": TILE, "width": TILE},
        image_grid_pinpoints=config.image_grid_pinpoints,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    processor = transformers.Granite4VisionProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="full",
        # 4.0's processor states the same ratio with other windows than the model's.
        downsample_rate="1/2" if hybrid else "2/4",
        chat_template=TEMPLATE,
    )
    processor.save_pretrained(folder)
    settings = json.loads(config.to_json_string())
    settings["text_config"]["model_type"] = "granite"
    if hybrid:
        _as_hybrid(model, settings)
    (folder / "config.json").write_text(json.dumps(settings))
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight.detach()
        for name, weight in model.named_parameters()
    }
    save_file(tensors, folder / "model.safetensors")
    return GraniteReference(folder, model.eval(), processor)


CASES = {"granite-4.1": save, "granite-4.0": partial(save, hybrid=True)}
