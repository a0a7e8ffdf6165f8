"""Pages from PDFs and images, and a model's answers as Markdown files."""

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
BATCH_PAGES = (
    12  # enough rows to share each read of the weights, while their KV stays a few hundred MB
)
