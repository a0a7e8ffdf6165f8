"""Lowers the limit on a field's items, since an object with a million takes seconds to send."""

import os
import sys

if "serve" in sys.orig_argv:
    from lorgnette.server import fields

    fields.MAX_ITEMS = int(os.environ["TEST_MAX_ITEMS"])
