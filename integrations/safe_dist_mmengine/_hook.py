"""The MMEngine hook that holds safe_dist's settings and reports the runner's progress."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import BaseLoop, FlexibleRunner

import safe_dist
from _safe_dist_shared import rescue_setting, switch
from safe_dist_mmengine._relay import relay
from safe_dist_mmengine._sections import cover_checkpoints, cover_metrics
from safe_dist_mmengine._start import notice, start


class SafeDistHook(Hook):
    """Watches the runner's job. The keywords are safe_dist's settings, such as `timeout`."""

    priority = "HIGHEST"  # So that a report is up to date when another hook is the one that hangs.

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        # Now, not in `before_run`: FlexibleRunner wraps the model between the two.
        self._late = start(settings)
        self._loaded_meta: dict[str, Any] = {}
        self._rescue: Any = None

    def before_run(self, runner: Any) -> None:
        """Start safe_dist if need be, copy its lines to the runner's log, and cover checkpoints."""
        relay.follow(runner)
        if start(self._settings, runner.work_dir) or self._late:
            self._late = False
            _warn_of_late_start(runner)
        cover_checkpoints(runner)
        given = self._settings.get("rescue")
        wanted = (
            rescue_setting.is_on() if given is None else safe_dist.Settings(rescue=given).rescue
        )
        if wanted and switch() is not False and isinstance(runner._train_loop, BaseLoop):
            self._rescue_next_run(runner)

    def _rescue_next_run(self, runner: Any) -> None:
        """Wrap the training loop's next `run`, since no hook is told of an exception."""
        from safe_dist_mmengine._rescue import RunnerRescue

        loop = runner.train_loop

        def run() -> Any:
            del loop.run
            self._rescue = RunnerRescue(runner, lambda: self._loaded_meta)
            try:
                return self._rescue.run(loop.run)
            finally:
                self._rescue = None

        loop.run = run

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        """Keep what a checkpoint says of the place in the data."""
        meta = checkpoint.get("meta")
        self._loaded_meta = meta.get("safe_dist", {}) if isinstance(meta, dict) else {}

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        """Under `rescue`, add the place in the data."""
        if self._rescue:
            self._rescue.complete(checkpoint)

    def after_run(self, runner: Any) -> None:
        """Clear the progress note."""
        safe_dist.progress("")

    def before_val(self, runner: Any) -> None:
        """Run the validation metrics' computation in sections."""
        cover_metrics(runner.val_loop)

    def before_test(self, runner: Any) -> None:
        """Run the test metrics' computation in sections."""
        cover_metrics(runner.test_loop)

    def _before_epoch(self, runner: Any, mode: str = "train") -> None:
        """Report progress, with the phase and the epoch as its note."""
        safe_dist.progress(_phase(runner, mode))

    def _before_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, mode: str = "train"
    ) -> None:
        """Report progress, with the phase, the epoch and the iteration as its note."""
        safe_dist.progress(f"{_phase(runner, mode)}, iteration {batch_idx + 1}")

    def _after_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        """Report progress."""
        safe_dist.progress()


def _phase(runner: Any, mode: str) -> str:
    """Return a note such as `train, epoch 3`.

    As in MMEngine's log, an evaluation belongs to the epoch that it follows.
    """
    epoch = runner.epoch + 1 if mode == "train" else runner.epoch
    return f"{mode}, epoch {epoch}" if epoch else mode


def _warn_of_late_start(runner: Any) -> None:
    """Warn that the hook was loaded too late for the launch checks."""
    flexible = isinstance(runner, FlexibleRunner)
    missed = "the launch checks" + ("" if flexible else " and the model check before DDP")
    notice(
        f"SafeDistHook was loaded after the process group was made, and missed {missed}. "
        "Add safe_dist = dict() to the config or, in a script, import safe_dist_mmengine and "
        "pass the hook to the runner in custom_hooks"
    )


HOOKS.register_module(module=SafeDistHook)
