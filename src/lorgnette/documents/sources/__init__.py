"""Input files as numbered pages, each with its pixels and perhaps a text layer."""
