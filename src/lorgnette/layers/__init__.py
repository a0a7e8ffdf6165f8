"""The layers that all model families share.

A layer that owns weights is an `AdaptableLayer`. It keeps the base model's weights in `base` and
builds an adapter's with `variant`. When it is called, a `Routing` says which each row takes.
"""
