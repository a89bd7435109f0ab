"""Start safe_dist for a runner."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import safe_dist
from _safe_dist_shared import debug, say
from safe_dist_mmengine._relay import relay


def start(settings: Mapping[str, Any], work_dir: str | None = None) -> bool:
    """Install safe_dist, and return whether the group already existed. Only rank 0 can tell."""
    logging.getLogger("safe_dist").addHandler(relay)
    chosen = settings.get("report_dir") or os.environ.get("SAFE_DIST_REPORT_DIR", "").strip()
    if work_dir is not None and not chosen:
        settings = {**settings, "report_dir": os.path.abspath(f"{work_dir}/safe_dist_reports")}
    debug("SafeDistHook asks for the job to be watched")
    before = relay.attachments
    safe_dist.install(**settings)
    return relay.attachments > before


def notice(text: str) -> None:
    """Print a warning, and log it so that it reaches the runner's log."""
    say(text)
    logging.getLogger("safe_dist").warning("safe-dist: %s", text)
