"""Labelled documents, as `train` and `eval` read them from JSON lines or CSV."""
