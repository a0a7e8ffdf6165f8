"""Speed and quality measurements. Run them from the repository root with `python -m`."""
