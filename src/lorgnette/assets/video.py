"""vLLM's vision example imports this name even when it runs on images."""

from lorgnette.core.errors import InputError

__all__ = ["VideoAsset"]


class VideoAsset:
    def __init__(self, name: str, num_frames: int = -1) -> None:
        raise InputError("lorgnette reads no video. Pass its frames as images.")
