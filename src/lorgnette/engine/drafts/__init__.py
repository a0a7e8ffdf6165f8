"""Guesses at an answer's next tokens, without a model. `speculation.py` says how they are used."""
