"""Headless Chromium, driven over a pipe with the input that a user's mouse would give."""

import json
import os
import select
import shutil
import signal
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,800 --remote-debugging-pipe"
)
# Chromium takes commands on descriptor 3 and answers on 4.
REDIRECTED = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Browser:
    def __init__(self, folder):
        if not CHROMIUM:
            pytest.skip("needs chromium")
        line = [CHROMIUM, *FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
        line += ["--no-sandbox"] * (os.geteuid() == 0)
        self.page = folder / "page.html"
        self.process = subprocess.Popen(
            ["sh", "-c", REDIRECTED, "sh", *line],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self.unread = b""
        self.session = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            os.killpg(self.process.pid, signal.SIGKILL)

    def _next(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], 90)[0], "chromium does not answer"
            more = self.process.stdout.read(1 << 20)
            assert more, "chromium has ended"
            self.unread += more
        text, _, self.unread = self.unread.partition(b"\0")
        message = json.loads(text)
        assert "error" not in message and message.get("method") != "Runtime.exceptionThrown", (
            message
        )
        return message

    def send(self, method, *, until=None, **params):
        """This waits for the answer, and for the event that `until` names."""
        command = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        result = None
        while result is None or until:
            message = self._next()
            result = message.get("result", result)
            until = None if message.get("method") == until else until
        return result

    def open(self, html):
        if not self.session:
            target = self.send("Target.createTarget", url="about:blank")
            self.session = self.send("Target.attachToTarget", **target, flatten=True)
            self.send("Page.enable")
            self.send("Runtime.enable")
        self.page.write_text(html)
        self.send("Page.navigate", url=self.page.as_uri(), until="Page.loadEventFired")
        self.value(NEXT_FRAME)

    def value(self, script):
        found = self.send(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def text(self, name):
        return self.value(f"byId({name!r}).textContent")

    def mouse(self, kind, x, y, **details):
        self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, **details)
        self.value(NEXT_FRAME)

    def click(self, name):
        box = self.value(f"byId({name!r}).getBoundingClientRect().toJSON()")
        for kind in ("mousePressed", "mouseReleased"):
            self.mouse(kind, box["x"] + 5, box["y"] + 5, button="left", clickCount=1)
