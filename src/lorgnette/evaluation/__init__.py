"""Measures a base model and its adapters on labelled documents.

`answering.py` gets all their answers in one batch, `scores.py` compares them with the labels, and
`report.py` shows the misses. `job.py` runs these for the command.
"""
