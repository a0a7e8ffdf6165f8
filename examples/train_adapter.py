"""Trains a LoRA adapter for SmolVLM with PEFT on a CPU, and measures its accuracy in lorgnette.

The task is to name a part's material from its hatching, by a drawing office's own convention.
"""

import argparse
import math
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    BatchFeature,
    PreTrainedModel,
    ProcessorMixin,
)

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = 512
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": SIZE}}
MATERIALS = {"Steel": "dots", "Wood": "grid", "Glass": "waves", "Copper": "diagonals"}
QUESTION = (
    "Which material is the hatched part made of: Steel, Wood, Glass or Copper? "
    "Answer with one word."
)
# Adapting only the last three of the tower's twelve layers keeps the backward pass short.
TARGETS = r".*(vision_model.*\.(9|10|11)\..*(_proj|fc1|fc2)|connector.*\.proj|text_model.*_proj)"
BATCH = 2
WARMUP_STEPS = 4


class Sample(NamedTuple):
    image: Image.Image
    material: str


def hatch(
    pen: ImageDraw.ImageDraw, pattern: str, ink: tuple[int, ...], gap: int, width: int
) -> None:
    for offset in range(0, 2 * SIZE, gap):
        if pattern == "dots":
            for x in range(0, SIZE, gap):
                pen.circle((x, offset), width + 2, ink)
        elif pattern == "grid":
            pen.line((0, offset, SIZE, offset), ink, width)
            pen.line((offset, 0, offset, SIZE), ink, width)
        elif pattern == "waves":
            wave = [(x, offset + gap / 3 * math.sin(3 * x / gap)) for x in range(0, SIZE, 2)]
            pen.line(wave, ink, width)
        else:
            pen.line((offset, 0, 0, offset), ink, width)


def drawing(pattern: str, rng: random.Random) -> Image.Image:
    """A hatched part on a sheet. Everything but the pattern is random."""
    paper = tuple(rng.randint(225, 255) for _ in range(3))
    ink = tuple(rng.randint(0, 120) for _ in range(3))
    sheet = Image.new("RGB", (SIZE, SIZE), paper)
    fill = sheet.copy()
    hatch(ImageDraw.Draw(fill), pattern, ink, gap=rng.randint(18, 30), width=rng.randint(2, 4))
    radius = rng.randint(170, 230)
    x = rng.randint(radius, SIZE - radius)
    y = rng.randint(radius, SIZE - radius)
    sides = rng.choice([4, 5, 6, 8, 60])
    rotation = rng.randrange(360)
    mask = Image.new("1", sheet.size)
    ImageDraw.Draw(mask).regular_polygon((x, y, radius), sides, rotation, fill=1)
    sheet.paste(fill, mask=mask)
    pen = ImageDraw.Draw(sheet)
    pen.regular_polygon((x, y, radius), sides, rotation, outline=ink, width=4)
    pen.circle((x, y), rng.randint(10, 40), paper, ink, 3)
    for _ in range(2):
        label = (rng.randrange(SIZE - 50), rng.choice([16, SIZE - 16]))
        pen.line((label, (x, y)), ink)
        pen.text(label, f"R{rng.randint(2, 99)}", ink, anchor="lm", font_size=20)
    return sheet


def dataset(count: int, seed: int) -> list[Sample]:
    """Every four consecutive samples hold each material once."""
    rng = random.Random(seed)
    materials = []
    for _ in range(count // len(MATERIALS)):
        materials += rng.sample(list(MATERIALS), len(MATERIALS))
    return [Sample(drawing(MATERIALS[material], rng), material) for material in materials]


def conversation(image_part: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image_part, {"type": "text", "text": QUESTION}]}]


def encode(processor: ProcessorMixin, image: Image.Image, answer: str = "") -> BatchFeature:
    prompt = processor.apply_chat_template(
        conversation({"type": "image"}), add_generation_prompt=True
    )
    return processor(text=prompt + answer, images=[image], return_tensors="pt")


def base_model() -> PreTrainedModel:
    return AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)


def train(processor: ProcessorMixin, samples: list[Sample], folder: Path) -> None:
    if any(len(processor.tokenizer.tokenize(f" {material}")) != 1 for material in MATERIALS):
        raise ValueError(
            "the loss and the PEFT evaluation need materials whose names are one token long"
        )
    torch.manual_seed(0)
    model = get_peft_model(base_model(), LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS))
    model.print_trainable_parameters()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=5e-4, betas=(0.9, 0.95), fused=True)
    steps = len(samples) // BATCH

    def learning_rate_factor(step: int) -> float:
        """Rises during the warm-up, stays at 1, and falls to 0 over the second half."""
        warm_up = (step + 1) / WARMUP_STEPS
        decay = 2 * (1 - step / steps)
        return min(warm_up, 1, decay)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, learning_rate_factor)
    for step in range(steps):
        total = 0.0
        for image, material in samples[step * BATCH : (step + 1) * BATCH]:
            inputs = encode(processor, image, f" {material}<end_of_utterance>")
            # The loss covers the answer's two tokens: the material and the end of the message.
            logits = model(**inputs, logits_to_keep=3, use_cache=False).logits[0, :-1]
            loss = torch.nn.functional.cross_entropy(logits, inputs.input_ids[0, -2:]) / BATCH
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step + 1}/{steps}: loss {total:.3f}", flush=True)
    model.save_pretrained(folder)
    # lorgnette reads the processor from there, and so gives this adapter's images one tile too.
    processor.save_pretrained(folder)


def report(name: str, answers: list[str], samples: list[Sample]) -> None:
    """Prints the share of answers that name the right material, in any case, and no other."""
    right = 0
    for answer, sample in zip(answers, samples, strict=True):
        named = [material for material in MATERIALS if material.lower() in answer.lower()]
        if named == [sample.material]:
            right += 1
    score = f"{right}/{len(samples)} = {right / len(samples):.1%}"
    print(f"{name}: {score}, first answers {answers[:4]}", flush=True)


@torch.no_grad()
def evaluate_peft(processor: ProcessorMixin, samples: list[Sample], folder: Path) -> None:
    model = PeftModel.from_pretrained(base_model(), folder)
    answers = []
    for sample in samples:
        logits = model(**encode(processor, sample.image), logits_to_keep=1).logits
        answers.append(processor.decode([int(logits.argmax())]))
    report("PEFT, whole adapter", answers, samples)


def evaluate_lorgnette(samples: list[Sample], folder: Path) -> None:
    from lorgnette import LLM, LoRARequest, SamplingParams

    llm = LLM(MODEL)
    chats = [conversation({"type": "image_pil", "image_pil": image}) for image, _ in samples]
    with tempfile.TemporaryDirectory() as stripped:
        shutil.copy(folder / "adapter_config.json", stripped)
        weights = load_file(folder / "adapter_model.safetensors")
        decoder = {name: weight for name, weight in weights.items() if ".text_model." in name}
        save_file(decoder, Path(stripped, "adapter_model.safetensors"))
        # Only the whole adapter's folder holds a processor. The others are told to take one tile.
        runs = {
            "base": (None, ONE_TILE),
            "whole adapter": (LoRARequest("whole", 1, str(folder)), None),
            "without tower and connector": (LoRARequest("decoder", 2, stripped), ONE_TILE),
        }
        params = SamplingParams(temperature=0, max_tokens=12)
        for name, (adapter, options) in runs.items():
            outputs = llm.chat(chats, params, lora_request=adapter, mm_processor_kwargs=options)
            report(f"lorgnette, {name}", [output.outputs[0].text for output in outputs], samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the adapter is saved")
    parser.add_argument(
        "--stages", nargs="+", choices=["train", "peft", "lorgnette"], help="default: all three"
    )
    args = parser.parse_args()
    processor = AutoProcessor.from_pretrained(MODEL, **ONE_TILE)
    unseen = dataset(60, seed=1)
    stages = {
        "train": lambda: train(processor, dataset(100, seed=0), args.folder),
        "peft": lambda: evaluate_peft(processor, unseen, args.folder),
        "lorgnette": lambda: evaluate_lorgnette(unseen, args.folder),
    }
    for name in args.stages or stages:
        start = time.perf_counter()
        stages[name]()
        print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
