"""Small LightOnOCR checkpoints in both spellings, with transformers as their reference."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers

import tiny
from oracle import chat_prompt, continuation_logits, text_prompt

PATCH = 6
EDGE = 132  # so an image takes at most 11 by 11 tokens
TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{{ '<|image_pad|>' if part.type == 'image' else part.text + '\\n' }}"
    "{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IMAGE_TOKENS = {
    "image_token": "<|image_pad|>",
    "image_break_token": "<|vision_pad|>",
    "image_end_token": "<|vision_end|>",
}


@dataclass
class LightOnOcrReference:
    folder: Path
    model: torch.nn.Module
    processor: transformers.LightOnOcrProcessor

    @property
    def targets(self):
        return {
            "tower": r".*vision_(encoder|tower)\..*_proj",
            "connector": r".*\.(merging_layer|linear_1|linear_2)",
            "language model": r".*language_model\.layers\..*_proj",
        }

    def inputs(self, text, images=(), **options):
        if images:
            prompt = chat_prompt(self.processor, text, images)
            # The authors round sizes to whole merged patches. Left to itself, transformers would
            # round them to single ones.
            options |= {"images": list(images), "patch_size": 2 * PATCH}
        else:
            prompt = text_prompt(self.processor, text)
        return dict(self.processor(text=prompt, return_tensors="pt", **options))

    def tiles(self, inputs):
        mean = torch.tensor(self.processor.image_processor.image_mean)
        std = torch.tensor(self.processor.image_processor.image_std)
        tiles = []
        for padded, size in zip(inputs["pixel_values"], inputs["image_sizes"], strict=True):
            height, width = size
            normalized = padded[:, :height, :width].permute(1, 2, 0)
            pixels = (normalized * std + mean) * 255
            tiles.append(pixels.round().byte().numpy())
        return tiles

    def logits(self, model, inputs, continuation):
        return continuation_logits(model, inputs, continuation)


def save(folder, mistral=False):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *IMAGE_TOKENS.values()]
    tokenizer = tiny.make_tokenizer(
        special, TEMPLATE, eos_token="<|im_end|>", extra_special_tokens=IMAGE_TOKENS
    )
    parts = {
        "vision_config": {
            "model_type": "pixtral",
            "hidden_size": 128,
            "intermediate_size": 150,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "head_dim": 64,
            "hidden_act": "silu",
            "image_size": EDGE,
            "patch_size": PATCH,
        },
        "text_config": {
            **tiny.DECODER,
            **tiny.token_settings(tokenizer),
            "model_type": "qwen3",
            "head_dim": 32,
            "max_position_embeddings": 2048,
            "rope_theta": 1e6,
        },
    }
    if mistral:
        config = transformers.Mistral3Config(**parts, image_token_index=tokenizer.image_token_id)
        model = transformers.Mistral3ForConditionalGeneration(config)
    else:
        config = transformers.LightOnOcrConfig(**parts, image_token_id=tokenizer.image_token_id)
        model = transformers.LightOnOcrForConditionalGeneration(config)
    tiny.randomize(model)
    # Without these flipped signs, the tied head would only repeat the last token.
    model.model.language_model.norm.weight.data[::2] *= -1
    model.save_pretrained(folder)
    published = {"architectures": ["LightOnOCRForConditionalGeneration"], "model_type": "mistral3"}
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | published))
    images = transformers.PixtralImageProcessorPil(patch_size=PATCH, size={"longest_edge": EDGE})
    processor = transformers.LightOnOcrProcessor(
        images, tokenizer, patch_size=PATCH, chat_template=TEMPLATE
    )
    if mistral:
        processor.save_pretrained(folder)  # nests the image settings in processor_config.json
    else:
        images.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return LightOnOcrReference(folder, model, processor)


CASES = {"lightonocr": save, "lightonocr-mistral3": partial(save, mistral=True)}
