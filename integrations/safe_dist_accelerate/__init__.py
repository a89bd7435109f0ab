"""safe_dist for Accelerate: a `safe_dist:` block in its config file, or one call of `install`."""

__all__ = ["install"]


def install(**settings: object) -> None:
    """`safe_dist.install`, and Accelerate's main-process work as sections.

    Call it before `Accelerator()` or `notebook_launcher`. Called later, it attaches to the group.
    """
    # Not at the top: this package is first imported from inside Accelerate's own import.
    from accelerate import PartialState

    import safe_dist
    from _safe_dist_boot import switch
    from safe_dist_accelerate import _state

    safe_dist.install(**settings)
    if switch() is not False:
        _state.adapt(PartialState)
