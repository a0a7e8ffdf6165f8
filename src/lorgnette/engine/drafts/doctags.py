"""All that drafting knows about markup. It is fitted to DocTags, which granite-docling writes.

DocTags wraps each block of a page in tags, and gives its box as four numbers:
`<text><loc_12><loc_30><loc_410><loc_58>Some words.</text>`. These rules are applied to every model,
whatever it writes. Where they do not fit, drafts are accepted less often, but no answer changes.
"""

import re

# The lengths of the n-grams that are looked up. A box's numbers come four tokens apart, so the
# lengths 4, 8 and 12 tell its four numbers from one another.
NGRAM_SIZES = (20, 12, 8, 4, 2, 1)

# The text of a token that is a number or a piece of a tag, such as the pieces of `<loc_12>`.
MARKUP_TOKEN = re.compile(r"\d+|loc|_|[<>].*", re.DOTALL)

# An answer's tags are not in the text that it is expected to follow, so matching skips them.
TAG = re.compile(r"<[^<>\s]*>")
UNFINISHED_TAG = re.compile(r"<[^<>\s]{0,12}$")
TAG_END = ">"
