"""Tools on the way in: what a request declares, and what the prompt and the grammar make of it."""
