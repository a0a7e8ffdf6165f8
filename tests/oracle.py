"""transformers' answer to a conversation, to hold ours against."""

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)


def conversation(text, images=()):
    if not images:
        return [{"role": "user", "content": text}]
    parts = [{"type": "image_pil", "image_pil": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


class Oracle:
    def __init__(self, model, vision=True):
        loader = AutoModelForImageTextToText if vision else AutoModelForCausalLM
        self.model = loader.from_pretrained(model, dtype=torch.float32).eval()
        self.processor = (AutoProcessor if vision else AutoTokenizer).from_pretrained(model)

    def inputs(self, text, images=(), **options):
        content = (
            [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
            if images
            else text
        )
        messages = [{"role": "user", "content": content}]
        prompt = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.processor(
            text=prompt, return_tensors="pt", **({"images": [images]} if images else {}), **options
        )

    def answer(self, inputs, max_tokens):
        """The greedy tokens, and the logits that chose them."""
        result = self.model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result.sequences[0, inputs["input_ids"].shape[1] :].tolist(), torch.cat(
            result.logits
        )
