"""The process that holds pdfium. It is run as a script and imports nothing of lorgnette, so it starts quickly.

A request is a line of JSON on stdin. A reply is a line of JSON on stdout, followed by `bytes` bytes of RGB rows.
"""

import json
import os
import sys
from functools import lru_cache
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

POINTS_PER_INCH = 72
CAUSES = {
    raw.FPDF_ERR_PASSWORD: "the PDF is locked with a password. Save an unlocked copy (qpdf --decrypt) and convert that",
    raw.FPDF_ERR_SECURITY: "the PDF is encrypted in a way that pdfium cannot open. Save an unlocked copy",
    raw.FPDF_ERR_FORMAT: "the PDF is damaged or cut short. Download or export it again",
}


@lru_cache(maxsize=1)  # pages are asked for one file after another
def load(path: str) -> Any:
    document = pdfium.PdfDocument(path)
    document.init_forms()  # or the values of a filled form are not drawn
    return document


def answer(request: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    document = load(request["path"])
    if request["want"] == "count":
        return {"count": len(document)}, b""
    page = document[request["index"]]
    try:
        if request["want"] == "text":
            return {"text": page.get_textpage().get_text_bounded()}, b""
        # pdfium rounds sizes up, so aim just short of the limit.
        scale = min(request["dpi"] / POINTS_PER_INCH, (request["max_side"] - 0.01) / max(page.get_size()))
        bitmap = page.render(scale=scale, rev_byteorder=True, force_bitmap_format=raw.FPDFBitmap_BGR)
        return {"size": [bitmap.width, bitmap.height], "stride": bitmap.stride}, bytes(bitmap.buffer)
    finally:
        page.close()


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    for line in sys.stdin.buffer:
        try:
            reply, pixels = answer(json.loads(line))
        except Exception as error:
            cause = CAUSES.get(getattr(error, "err_code", None), f"pdfium cannot read it ({error})")
            reply, pixels = {"error": cause}, b""
        replies.write(json.dumps(reply | {"bytes": len(pixels)}).encode() + b"\n")
        replies.write(pixels)
        replies.flush()


if __name__ == "__main__":
    main()
