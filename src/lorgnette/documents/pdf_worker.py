"""The process that holds pdfium. It is run as a script and imports nothing of lorgnette, so it starts quickly.

A request is a line of JSON on stdin. A reply is a line of JSON on stdout, followed by `bytes` bytes of RGB rows.
"""

import ctypes
import json
import math
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

POINTS_PER_INCH = 72
CAUSES = {
    raw.FPDF_ERR_PASSWORD: "the PDF is locked with a password. Give it with --password",
    raw.FPDF_ERR_SECURITY: "the PDF is encrypted in a way that pdfium cannot open. Save an unlocked copy",
    raw.FPDF_ERR_FORMAT: "the PDF is damaged or cut short. Download or export it again",
}
WRONG_PASSWORD = "the password does not open this PDF. Check --password"
GRID = 10_000  # pdfium maps places to whole pixels
FIELDS = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
SECRET_FIELD = 1 << 13  # drawn as asterisks


@lru_cache(maxsize=1)  # pages are asked for one file after another
def load(path: str, password: str) -> Any:
    try:
        document = pdfium.PdfDocument(path)
    except pdfium.PdfiumError as error:
        if not password or error.err_code != raw.FPDF_ERR_PASSWORD:
            raise
        document = pdfium.PdfDocument(path, password=password)
    document.init_forms()  # or the values of a filled form are not drawn
    return document


def text_layer(page: Any) -> dict[str, Any]:
    text, pieces, turns = page.get_textpage(), [], Counter[int]()
    codes = (raw.FPDFText_GetUnicode(text, index) for index in range(text.count_chars()))
    whole = "".join(chr(code) if code <= sys.maxunicode else "\ufffd" for code in codes)
    x, y, across, down, matrix = (
        ctypes.c_double(),
        ctypes.c_double(),
        ctypes.c_int(),
        ctypes.c_int(),
        raw.FS_MATRIX(),
    )
    for piece in re.finditer(r"\S+", whole):
        raw.FPDFText_GetCharOrigin(text, middle := sum(piece.span()) // 2, x, y)
        raw.FPDF_PageToDevice(page, 0, 0, GRID, GRID, 0, x, y, across, down)
        if (
            0 <= across.value <= GRID
            and 0 <= down.value <= GRID
            and raw.FPDFText_GetMatrix(text, middle, matrix)
        ):
            joined = piece[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            pieces.append((joined, across.value / GRID, down.value / GRID))
            angle = math.degrees(math.atan2(matrix.b, matrix.a)) + 180 * (
                raw.FPDFText_GetFontSize(text, middle) < 0
            )
            turns[(round(angle / 90) * 90 - page.get_rotation()) % 360] += len(joined)
    if 5 * len(re.findall("[\0\x01\x03-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]", whole)) > turns.total():
        pieces = []  # its fonts do not say which characters they draw
    return {
        "pieces": pieces,
        "turn": next((turn for turn, n in turns.items() if n > 0.6 * turns.total()), None),
    }


def filled_fields(page: Any, form: Any) -> Iterator[tuple[str, str]]:
    def string(read: Any, widget: Any) -> str:
        buffer = ctypes.create_string_buffer(max(2, read(form, widget, None, 0)))
        read(form, widget, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
        return buffer.raw[:-2].decode("utf-16-le", "replace").strip()

    for index in range(raw.FPDFPage_GetAnnotCount(page) if form else 0):
        widget = raw.FPDFPage_GetAnnot(page, index)
        hidden = raw.FPDFAnnot_GetFlags(widget) & (
            raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
        )
        if raw.FPDFAnnot_GetSubtype(widget) == raw.FPDF_ANNOT_WIDGET and not hidden:
            typed = raw.FPDFAnnot_GetFormFieldType(form, widget) in FIELDS
            shown = typed and not raw.FPDFAnnot_GetFormFieldFlags(form, widget) & SECRET_FIELD
            if (shown or raw.FPDFAnnot_IsChecked(form, widget)) and (
                value := string(raw.FPDFAnnot_GetFormFieldValue, widget)
            ):
                yield (
                    string(raw.FPDFAnnot_GetFormFieldName, widget),
                    value if typed else f"[x] {value}",
                )
        raw.FPDFPage_CloseAnnot(widget)


def answer(request: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    document = load(request["path"], request["password"])
    if request["want"] == "count":
        return {"count": len(document)}, b""
    page = document[request["index"]]
    try:
        if request["want"] == "text":
            return {"text": page.get_textpage().get_text_bounded()}, b""
        if request["want"] == "layer":
            return text_layer(page) | {"fields": list(filled_fields(page, document.formenv))}, b""
        # pdfium rounds sizes up, so aim just short of the limit.
        scale = min(
            request["dpi"] / POINTS_PER_INCH, (request["max_side"] - 0.01) / max(page.get_size())
        )
        bitmap = page.render(
            scale=scale, rev_byteorder=True, force_bitmap_format=raw.FPDFBitmap_BGR
        )
        return {"size": [bitmap.width, bitmap.height], "stride": bitmap.stride}, bytes(
            bitmap.buffer
        )
    finally:
        page.close()


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            reply, pixels = answer(request)
        except Exception as error:
            causes = CAUSES | (
                {raw.FPDF_ERR_PASSWORD: WRONG_PASSWORD} if request["password"] else {}
            )
            cause = causes.get(getattr(error, "err_code", None), f"pdfium cannot read it ({error})")
            reply, pixels = {"error": cause}, b""
        replies.write(json.dumps(reply | {"bytes": len(pixels)}).encode() + b"\n")
        replies.write(pixels)
        replies.flush()


if __name__ == "__main__":
    signal.signal(
        signal.SIGPIPE, signal.SIG_DFL
    )  # if the parent is killed, end without a traceback
    main()
