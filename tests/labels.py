"""Labelled pictures that a tiny model learns in seconds."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}
TRAIN_QUICKLY = ["--epochs", "8", "--learning-rate", "0.004"]


def write_rows(path, rows):
    path = Path(path)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_shapes(folder, count=12, seed=0):
    """Each picture has a box of one colour. Only a red one has a note. Returns the data file."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    generator = random.Random(seed)
    rows = []
    for index in range(count):
        colour = list(COLOURS)[index % 2]
        image = Image.new("RGB", (90 + generator.randrange(20), 70), "white")
        left, top = generator.randrange(2, 12), generator.randrange(2, 12)
        ImageDraw.Draw(image).rectangle((left, top, left + 75, top + 55), COLOURS[colour])
        image.save(folder / f"{index}.png")
        answer = {"colour": colour, "note": "é" if colour == "red" else None}
        rows.append({"file": f"{index}.png", "answer": answer})
    return write_rows(folder / "shapes.jsonl", rows)
