"""From PDFs and images to Markdown and other formats.

Every page takes the same way, whether the command, the server or Ray converts it:

1. `sources/` finds the files, and gives each page's pixels and text layer.
2. `reading/` prepares a page with `ink/`, asks the model, and checks the answer. It tries again
   if the answer has a fault that the text layer cannot mend.
   `pipeline.py` runs this for many pages at once. The result is a `Transcript`.
3. `record.py` stores the transcript, so that a job can be resumed. `resume.py` takes each
   page's transcript from there, and starts the model only for those that are missing.
4. `reconcile/` parses it with `markup/`, and writes the PDF's own characters into its blocks.
5. `assemble/` makes one document of the pages: its running text, levels and joints.
6. `output/` renders the elements, and writes the files. `chunks/` cuts them for a search index.

Steps 4 to 6 need no model, and `finish.py` joins 4 and 5. `job.py` runs all six for the command.
"""

from lorgnette.core.device_default import DeviceDefault

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"
# This many pages share each read of the weights, while their KV cache stays a few hundred MB.
# A GPU's step takes about as long for many pages as for few, and these leave each room for drafts.
BATCH_PAGES = DeviceDefault(12, on_gpu=64)
STATE_FOLDER = ".lorgnette"  # in an output folder, for the job's record
