"""Reads one page: prepares it, asks the model, checks the answer, and tries again if in doubt."""
