"""Read a file or standard input as text, whatever its compression and encoding."""

import codecs
import contextlib
import gzip
import io
import itertools
import math
import os
import sys
from collections.abc import Generator, Iterator
from typing import cast

import charset_normalizer
from xopen import xopen

from safe_dist._explain.dumps.dump_search import looks_like_a_dump

from .phrases import printable

BLOCK_BYTES = 1 << 18
_SAMPLE_BYTES = 4096
# A compressed log may unpack to the larger of this size and this multiple of its own.
_MAX_UNPACKED_BYTES = 256 << 20
_MAX_UNPACKED_RATIO = 100
# Code pages are left out: the messages are ASCII in all of them, and a guess made from a log's
# first lines would garble the UTF-8 that follows.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_MAX_CONTROL_SHARE = 0.04
# Logs hold bells, backspaces and escapes, and a crash leaves runs of NUL on network file systems.
_NEVER_IN_TEXT = frozenset(map(chr, range(32))) - set("\0\a\b\t\n\v\f\r\x1b")
_MISTAKEN_FOR_LOGS = {
    b"PK\x03\x04": "a zip archive or a checkpoint",
    b"\x7fELF": "a program or a core dump",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF-": "a PDF",
    **{bytes([0x80, n]): "a pickle" for n in range(2, 6)},
}


class LogError(ValueError):
    """The input cannot be read as a log. The message is meant for the user."""


def _decompressed(buffered: "io.BufferedReader[io.RawIOBase]") -> io.BufferedIOBase:
    """Return a stream of the content, decompressed if its first bytes call for that."""
    # xopen's faster gzip reader drops the last block of a cut archive, where the error is.
    if buffered.peek().startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=buffered)
    return cast(io.BufferedIOBase, xopen(buffered, "rb", threads=0))


class Source:
    """One log file, or stdin. `empty` and `cut_short` are known once `blocks` is exhausted."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.name = "standard input" if path == "-" else printable(path)
        self.empty = True
        self.cut_short = False
        self.skipped = False
        """Whether the middle of a very long line was left unparsed."""

    def note_skip(self) -> None:
        """Record that part of a very long line was left unparsed."""
        self.skipped = True

    def blocks(self) -> Iterator[str]:
        """Yield the log as blocks of decoded text, or raise `LogError` if it is no text log."""
        with contextlib.closing(self._chunks()) as chunks:
            head = b""
            while len(head) < _SAMPLE_BYTES and (chunk := next(chunks, b"")):
                head += chunk
            if looks_like_a_dump(head):
                raise LogError(
                    f"{self.name} holds a Flight Recorder dump, and only a dump's file name tells "
                    "its rank; copy the dumps into a folder, keep their names, and give that folder"
                )
            sample = head[:_SAMPLE_BYTES]
            match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS).best()
            encoding = match.encoding if match else "utf_8"
            self._refuse_binary(sample, encoding)
            for text in codecs.iterdecode(itertools.chain([head], chunks), encoding, "replace"):
                # Dropping NUL also rescues UTF-16 that PowerShell's >> appended to a UTF-8 file.
                text = text.replace("\0", "").removeprefix("\ufeff")
                text = text.replace("\xa0", " ")  # Web pages and chat programs paste spaces so.
                self.empty = self.empty and not text.strip()
                yield text
        if self.empty and head and not head.strip(b"\0"):
            raise LogError(f"{self.name} is not a text log: it holds only zero bytes")

    def _chunks(self) -> Generator[bytes, None, None]:
        """Yield the log's decompressed bytes, or raise `LogError` if they cannot be read."""
        produced = 0
        try:
            with contextlib.ExitStack() as stack:
                file = sys.stdin.buffer
                size = 0
                if self._path != "-":
                    # xopen would trust the name, and browsers unpack a download but keep its .gz.
                    descriptor = stack.enter_context(open(self._path, "rb")).fileno()
                    file = stack.enter_context(open(descriptor, "rb", closefd=False))
                    size = os.fstat(descriptor).st_size
                # A full buffer lets a peek see a whole magic number even on a slow pipe.
                buffered = io.BufferedReader(cast(io.RawIOBase, file))
                stream = stack.enter_context(_decompressed(buffered))
                unpacked = max(_MAX_UNPACKED_BYTES, _MAX_UNPACKED_RATIO * size)
                most = math.inf if stream is buffered else unpacked
                while chunk := stream.read1(BLOCK_BYTES):
                    if (produced := produced + len(chunk)) > most:
                        raise LogError(
                            f"it unpacks to over {unpacked >> 20} MiB, which is past the limit; "
                            "unpack it into a pipe to `safe-dist explain -`"
                        )
                    yield chunk
        except IsADirectoryError:
            raise LogError(f"{self.name} is a directory; name the log files in it") from None
        except EOFError:
            # A job that is killed while it compresses its output leaves exactly this.
            if not produced:
                raise LogError(f"cannot read {self.name}: its compressed data is cut") from None
            self.cut_short = True
        except Exception as error:  # Each decompressor has an error class of its own.
            reason = getattr(error, "strerror", None) or error
            raise LogError(f"cannot read {self.name}: {reason}") from None

    def _refuse_binary(self, sample: bytes, encoding: str) -> None:
        """Raise `LogError` if the first bytes are not text."""
        for magic, kind in _MISTAKEN_FOR_LOGS.items():
            if sample.startswith(magic):
                raise LogError(f"{self.name} is not a text log: it looks like {kind}")
        text = sample.decode(encoding, "replace").replace("\0", "")
        if sum(char in _NEVER_IN_TEXT for char in text) > _MAX_CONTROL_SHARE * len(text):
            is_tar = sample.startswith(b"ustar", 257)
            what = "is a tar archive; unpack it first" if is_tar else "holds binary data"
            raise LogError(f"{self.name} is not a text log: it {what}")
