"""The logits of a given continuation, with which tests and benchmarks compare models."""

import torch
from torch import Tensor

from lorgnette.core.adapter import Adapter
from lorgnette.core.prompt import Prompt
from lorgnette.engine.encoder import ImageEncoder
from lorgnette.engine.runner import ModelRunner
from lorgnette.engine.scheduler import Scheduler
from lorgnette.engine.sequence import Sequence


def score_continuation(
    prompt: Prompt,
    continuation: list[int],
    adapter: Adapter,
    scheduler: Scheduler,
    encoder: ImageEncoder,
    runner: ModelRunner,
    vocab_size: int,
) -> Tensor:
    """Returns the row of logits that predicts each token. The scheduler must hold nothing else."""
    first_position = len(prompt.token_ids) - 1
    sequence = Sequence(prompt, prompt.token_ids + continuation[:-1], first_position, adapter)
    result = torch.empty(len(continuation), vocab_size)
    scheduler.add(sequence)
    try:
        while pending := scheduler.next_image():
            features = encoder.encode(pending.image, adapter, scheduler.upcoming_tiles(adapter))
            sequence.features[pending.image] = features
        while sequence.next_logits < len(sequence.token_ids):
            (chunk,) = scheduler.schedule()
            for logits in runner.run([chunk]):
                start = sequence.next_logits - first_position
                result[start : start + len(logits.rows)] = logits.values.cpu()
                sequence.next_logits += len(logits.rows)
            scheduler.commit(chunk)
    finally:
        scheduler.remove(sequence)
    return result
