"""Makes a file's pages into one document.

Each step takes and gives a stream of pages, and remembers little of those before. So memory stays
flat, and pages still appear while the job runs. `finish.py` runs the steps in this order:

1. `headers.py` takes running headers and footers out of the body.
2. `captions.py` moves each caption next to its picture or table.
3. `headings.py` gives the headings their levels.
4. `joints.py` finds what a page or a column break has cut. `prose_joints.py` and
   `block_joints.py` follow the elements, and `paragraphs.py` and `tables.py` weigh the signs.
5. `lists.py` gives list items their depth.

The pages keep their own elements. An output that wants the whole document joins those with
`flow.py`.
"""
