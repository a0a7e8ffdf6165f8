"""Rebuilds a table from where its words are drawn. `rebuild.py` is the way in."""
