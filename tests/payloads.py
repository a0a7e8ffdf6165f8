"""Tensors as clients send them."""

import base64
import io

import torch


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def as_base64(data):
    return base64.b64encode(data).decode()


def payload(value):
    return as_base64(saved(value))


def embeds_chat(*values, **fields):
    """One user message, with an image_embeds part for each value."""
    parts = [{"type": "image_embeds", "image_embeds": value, **fields} for value in values]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Look"}]}]
