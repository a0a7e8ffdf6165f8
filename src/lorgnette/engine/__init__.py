"""Continuous batching: from prompts to tokens. Start reading at `Engine.step` in `engine.py`.

A `Request` becomes a `RequestState`, which has a `Sequence` and a `Completion` for each of its `n`
choices. A step runs either one layer of the vision tower or one pass of the decoder. A pass of the
decoder has three parts:

1. Schedule. The `Scheduler` picks chunks of sequences, and `Speculation` adds drafts to them.
2. Run. The `ModelRunner` computes their logits.
3. Accept. A `Sampler` draws a token from each row of logits, and the `RequestState` takes it.
"""
