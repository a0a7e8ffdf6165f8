"""Cuts a document into chunks for a search index.

`pieces.py` divides each passage into pieces that fit the limit, and `chunker.py` packs those.
"""
