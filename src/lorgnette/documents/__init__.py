"""Pages from PDFs and images, and a model's answers as Markdown files."""

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
