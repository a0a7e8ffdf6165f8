"""PDFs with features that the example page lacks."""

import io
from hashlib import md5

import numpy as np
from PIL import Image

from examples.make_page import pdf, text

PAD = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")


def rc4(key, content):
    box, j, out = list(range(256)), 0, bytearray()
    for i in range(256):
        j = (j + box[i] + key[i % len(key)]) % 256
        box[i], box[j] = box[j], box[i]
    j = 0
    for n, byte in enumerate(content, 1):
        j = (j + box[i := n % 256]) % 256
        box[i], box[j] = box[j], box[i]
        out.append(byte ^ box[(box[i] + box[j]) % 256])
    return bytes(out)


def locked(password):
    """One page that says "Hidden", under 40-bit RC4. Its owner's password is "owner"."""
    content = text(5, 10, "Hidden", size=30).encode()
    plain, user = pdf(content.decode(), size=(200, 40)), (password.encode("latin-1") + PAD)[:32]
    owner = rc4(md5((b"owner" + PAD)[:32]).digest()[:5], user)
    key = md5(user + owner + (-4).to_bytes(4, "little", signed=True) + b"id").digest()[:5]
    number = int(plain[: plain.index(content)].rpartition(b" 0 obj")[0].split()[-1])
    hidden = rc4(md5(key + number.to_bytes(5, "little")).digest()[:10], content)
    keys = f"/O <{owner.hex()}> /U <{rc4(key, PAD).hex()}>"
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 {keys} >>"
    return plain.replace(content, hidden).replace(
        b"/Root", f"{lock} /ID [(id) (id)] /Root".encode()
    )


def from_objects(objects):
    """The first object is the catalog. Each is text, or a stream as a pair of keys and bytes."""
    body = bytearray(b"%PDF-1.7\n")
    table = b"0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        if isinstance(content, str):
            source = content.encode("latin-1")
        else:
            keys, data = content
            source = b"<< %b /Length %d >>\nstream\n%b\nendstream" % (
                keys.encode(),
                len(data),
                data,
            )
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%b\nendobj\n" % (number, source)
    size = len(objects) + 1
    trailer = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % (size, len(body))
    return bytes(body) + b"xref\n0 %d\n" % size + table + trailer


def one_page(content, *more_objects, size=(595, 842), catalog="", page="", resources=""):
    """`more_objects` are numbered from 5. The font /R is that of `text`."""
    font = "/Font << /R << /Type /Font /Subtype /Type1 /BaseFont /Times-Roman >> >>"
    return from_objects(
        [
            f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
            "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] /Contents 4 0 R"
            f" /Resources << {font} {resources} >> {page} >>",
            ("", content.encode()),
            *more_objects,
        ]
    )


def form(content, field, size=(595, 842), colour="0 g"):
    """A page with one text field, of which `field` gives the name, the value and the place."""
    widget = f"<< /Type /Annot /Subtype /Widget /FT /Tx {field} /DA (/Helv 14 Tf {colour}) >>"
    catalog = "/AcroForm << /Fields [5 0 R] /NeedAppearances true >>"
    return one_page(content, widget, size=size, catalog=catalog, page="/Annots [5 0 R]")


def slow_page():
    """40,000 translucent fills of the whole page, which take minutes to draw."""
    keys = "/Subtype /Form /BBox [0 0 595 842]"
    keys += " /Resources << /ExtGState << /G << /ca 0.01 /BM /Multiply >> >> >>"
    fills = (keys, b"/G gs " + b"0 0 595 842 re f\n" * 200)
    return one_page("/X Do\n" * 200, fills, resources="/XObject << /X 5 0 R >>")


def scanned_book(pages):
    """Each small page holds an image of its own, of half a megabyte."""
    noise = np.random.default_rng(0).integers(0, 256, (800, 600), dtype=np.uint8)
    jpeg = io.BytesIO()
    Image.fromarray(noise).save(jpeg, "JPEG", quality=95)
    image_keys = "/Subtype /Image /Width 600 /Height 800 /ColorSpace /DeviceGray"
    image_keys += " /BitsPerComponent 8 /Filter /DCTDecode"
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(pages))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Count {pages} /Kids [{kids}] >>",
        ("", b"30 0 0 40 0 0 cm /I Do"),
    ]
    for index in range(pages):
        objects.append(
            "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 30 40] /Contents 3 0 R"
            f" /Resources << /XObject << /I {5 + 2 * index} 0 R >> >> >>"
        )
        objects.append((image_keys, jpeg.getvalue()))
    return from_objects(objects)


def in_any_script(content, *texts, **options):
    """A page whose font /U draws the letters from "A" on, and says that they are `texts`.

    So a page can hold any script on a machine that has no font for it. A glyph is 0.6 em wide.
    """
    pairs = [
        f"<{code:02x}> <{each.encode('utf-16-be').hex()}>" for code, each in enumerate(texts, 65)
    ]
    to_unicode = "1 begincodespacerange <00> <ff> endcodespacerange"
    to_unicode += f" {len(pairs)} beginbfchar {' '.join(pairs)} endbfchar"
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Courier /ToUnicode 5 0 R >>"
    return one_page(content, ("", to_unicode.encode()), resources=fonts(U=font), **options)


def fonts(**more):
    """Resources for `one_page`, with these fonts beside /R."""
    named = {"R": "<< /Type /Font /Subtype /Type1 /BaseFont /Times-Roman >>"} | more
    return f"/Font << {' '.join(f'/{name} {font}' for name, font in named.items())} >>"


def grey_jpeg(image):
    """An image object, as `from_objects` takes it."""
    jpeg = io.BytesIO()
    image.convert("L").save(jpeg, "JPEG")
    keys = f"/Subtype /Image /Width {image.width} /Height {image.height} /ColorSpace /DeviceGray"
    return keys + " /BitsPerComponent 8 /Filter /DCTDecode", jpeg.getvalue()


def korean_font(direction="H"):
    """It is not embedded, and takes text in UTF-16. "V" writes downwards."""
    name = "/Type /Font /BaseFont /HYSMyeongJo-Medium"
    glyphs = "/CIDSystemInfo << /Registry (Adobe) /Ordering (Korea1) /Supplement 2 >>"
    return (
        f"<< {name} /Subtype /Type0 /Encoding /UniKS-UCS2-{direction}"
        f" /DescendantFonts [<< {name} /Subtype /CIDFontType0 {glyphs} >>] >>"
    )
