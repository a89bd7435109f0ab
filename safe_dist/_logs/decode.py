"""A file or standard input as blocks of text, whatever its compression and encoding."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from typing import Any, cast

from .phrases import printable

BLOCK_BYTES = 1 << 18
_SAMPLE_BYTES = 4096
_MAX_CONTROL_SHARE = 0.04
# Logs hold bells, backspaces and escapes, and a crash leaves runs of NUL on network file systems.
_NEVER_IN_TEXT = frozenset(map(chr, range(32))) - set("\0\a\b\t\n\v\f\r\x1b")
_BINARY_KINDS = {
    b"PK\x03\x04": "a zip archive or a checkpoint",
    b"\x28\xb5\x2f\xfd": "zstd data; pipe it in with zstdcat",
    b"\x7fELF": "a program or a core dump",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF-": "a PDF",
    **{bytes([0x80, n]): "a pickle; torchfrtrace reads Flight Recorder dumps" for n in range(2, 6)},
}
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class LogError(ValueError):
    """The input cannot be read as a log. The message is meant for the user."""


class _Replay(io.RawIOBase):
    """Puts back the bytes read to recognise a stream, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)


class Source:
    """One log. `empty` and `cut_short` are known once `blocks` is exhausted."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.name = "standard input" if path == "-" else printable(path)
        self.empty = True
        self.cut_short = False

    def blocks(self) -> Iterator[str]:
        try:
            if self._path == "-":
                yield from self._decode(cast(io.BufferedIOBase, sys.stdin.buffer))
            else:
                with open(self._path, "rb") as stream:
                    yield from self._decode(stream)
        except IsADirectoryError:
            raise LogError(f"{self.name} is a directory; name the log files in it") from None
        except (OSError, zlib.error, ImportError) as error:
            reason = getattr(error, "strerror", None) or error
            raise LogError(f"cannot read {self.name}: {reason}") from None

    def _decode(self, stream: io.BufferedIOBase) -> Iterator[str]:
        chunks = self._chunks(stream)
        head = b""
        for chunk in chunks:
            head += chunk
            if len(head) >= _SAMPLE_BYTES:
                break
        encoding = _encoding_of(head[:_SAMPLE_BYTES])
        self._refuse_binary(head[:_SAMPLE_BYTES], encoding)
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        data = head
        while data:
            # Dropping NUL also rescues UTF-16 that PowerShell's >> appended to a UTF-8 file.
            text = decoder.decode(data).replace("\0", "")
            text = text.replace("\xa0", " ")  # As web pages and chat programs paste spaces.
            self.empty = self.empty and not text.strip()
            yield text
            data = next(chunks, b"")
        if self.empty and head and not head.strip(b"\0"):
            raise LogError(f"{self.name} is not a text log: it holds only zero bytes")

    def _chunks(self, stream: io.BufferedIOBase) -> Iterator[bytes]:
        # These readers only wrap the stream, which its opener closes.
        magic = stream.read(10)
        whole = io.BufferedReader(_Replay(magic, stream))
        reader: io.BufferedIOBase = whole
        damage: tuple[type[Exception], ...] = ()
        if magic.startswith(b"\x1f\x8b"):
            reader = gzip.GzipFile(fileobj=whole)
        elif magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
            import bz2  # Optional in a Python build, as is lzma.

            reader = bz2.BZ2File(whole)
        elif magic.startswith(b"\xfd7zXZ"):
            import lzma

            reader = lzma.LZMAFile(whole)  # noqa: SIM115
            damage = (lzma.LZMAError,)
        produced = False
        try:
            while chunk := reader.read1(BLOCK_BYTES):
                produced = True
                yield chunk
        except EOFError:
            # A job that is killed while it compresses its output leaves exactly this.
            if not produced:
                raise LogError(f"cannot read {self.name}: its compressed data is cut") from None
            self.cut_short = True
        except damage as error:
            raise LogError(f"cannot read {self.name}: {error}") from None

    def _refuse_binary(self, sample: bytes, encoding: str) -> None:
        for magic, kind in _BINARY_KINDS.items():
            if sample.startswith(magic):
                raise LogError(f"{self.name} is not a text log: it looks like {kind}")
        text = sample.decode(encoding, "replace").replace("\0", "")
        if sum(char in _NEVER_IN_TEXT for char in text) > _MAX_CONTROL_SHARE * len(text):
            raise LogError(f"{self.name} is not a text log: it holds binary data")


def _encoding_of(sample: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if sample.startswith(mark):
            return encoding
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
