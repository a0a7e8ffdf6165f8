"""From PDFs and images to the fields of a schema.

1. `task.py` settles what is asked: a prompt and a schema, from the options or an adapter's folder.
   `schema.py` reads a schema, and `fields.py` has what follows from it.
2. `asking.py` makes one request of a document's pages, which the `Pipeline` of `documents` runs.
   Training and evaluation ask in the same way.
3. `answers.py` reads the fields from the recorded answers, and `text_check.py` looks for their
   values in the PDF's own text.
4. `formats.py` and `output_file.py` write them.

`job.py` runs all this for the command and for Python.
"""

# For use without an adapter. granite-docling learns fields better, but as published it is made
# to convert pages, and not to answer questions.
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
