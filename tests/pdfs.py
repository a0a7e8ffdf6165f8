"""An encrypted PDF, by the standard security handler's second revision (40-bit RC4)."""

from hashlib import md5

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
    """One page that says "Hidden". Its owner's password is "owner"."""
    content = text(5, 10, "Hidden", size=30).encode()
    plain, user = pdf(content.decode(), size=(200, 40)), (password.encode("latin-1") + PAD)[:32]
    owner = rc4(md5((b"owner" + PAD)[:32]).digest()[:5], user)
    key = md5(user + owner + (-4).to_bytes(4, "little", signed=True) + b"id").digest()[:5]
    number = int(plain[: plain.index(content)].rpartition(b" 0 obj")[0].split()[-1])
    hidden = rc4(md5(key + number.to_bytes(5, "little")).digest()[:10], content)
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{owner.hex()}> /U <{rc4(key, PAD).hex()}> >>"
    return plain.replace(content, hidden).replace(
        b"/Root", f"{lock} /ID [(id) (id)] /Root".encode()
    )
