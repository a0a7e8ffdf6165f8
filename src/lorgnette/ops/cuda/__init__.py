"""The ops on a GPU. Importing any module of this package but `card.py` needs Triton."""
