"""Importing this module sends each finding to a chat, and to Kubernetes as the pod's last words."""

import html
import json
import os
import urllib.request
from pathlib import Path

import safe_dist


def speaks_for_the_job(finding):
    """A culprit may be dead, so the first rank that is none speaks."""
    if not safe_dist.is_initialized():  # The launch was refused.
        return os.environ.get("RANK", "0") == "0"
    innocent = (rank for rank in range(safe_dist.get_world_size()) if rank not in finding.culprits)
    return safe_dist.get_rank() == next(innocent, 0)


@safe_dist.on_finding
def post_to_chat(finding):
    if (url := os.environ.get("CHAT_WEBHOOK")) and speaks_for_the_job(finding):
        # A report quotes the script and its errors, where a chat would obey <!channel> or ```.
        report = html.escape(finding.text, quote=False).replace("```", "'''")
        body = json.dumps({"text": f"```{report}```"}).encode()
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=10).close()


@safe_dist.on_finding
def tell_kubernetes(finding):
    path = Path(os.environ.get("TERMINATION_LOG", "/dev/termination-log"))
    if finding.severity == "error" and path.is_file():
        keys = ("code", "summary", "hosts", "step", "retry")
        path.write_text(json.dumps({key: getattr(finding, key) for key in keys}))
