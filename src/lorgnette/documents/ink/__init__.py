"""What the pixels of a page say without a model: where it has text, and which way is up."""
