"""Format a place in the user's code."""

from safe_dist._model.calls import Frame, Site


def place(frame: Frame) -> str:
    """Return `file:line` for a frame, with a long or absolute path shortened."""
    path = frame.file.replace("\\", "/").rpartition("-packages/")[2]
    if path.startswith("/") or path[1:2] == ":" or len(path) > 48:
        path = "/".join(path.split("/")[-2:])
    return f"{path}:{frame.line}"


def at(site: Site | None) -> str:
    """Return ` at file:line` for a site's innermost frame, or "" if it has none."""
    frames = (site.frames or site.inner) if site else ()
    return f" at {place(frames[0])}" if frames else ""
