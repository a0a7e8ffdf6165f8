"""Renders elements as Markdown, text, HTML or JSON, and writes the files."""
