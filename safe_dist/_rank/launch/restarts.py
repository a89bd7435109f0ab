"""Find which attempt of its job this process is, and consult the records of the earlier ones."""

import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence

from safe_dist._model import attempts
from safe_dist._model.attempts import Attempt
from safe_dist._model.digest import fingerprint
from safe_dist._model.messages import Launch
from safe_dist._model.sites import is_the_scripts
from safe_dist._rank.evidence.origin import Origin
from safe_dist._rank.trace.recorder import Recorder
from safe_dist._report.attempt_files import load_attempts, save_attempt


def _count(environ: Mapping[str, str], name: str) -> int:
    value = environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def find_launch(environ: Mapping[str, str], argv: Sequence[str]) -> Launch | None:
    """Return the launch that these variables and arguments describe, if they name a job."""
    # torchrun makes a new folder for each launch: FOLDER/attempt_N/LOCAL_RANK/error.json.
    folder, found, _ = environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition(f"{os.sep}attempt_")
    agent = fingerprint(folder) if found else 0
    if not (job := environ.get("SLURM_JOB_ID") or agent):
        return None
    name = fingerprint((environ.get("SLURM_CLUSTER_NAME"), job, list(argv)))
    restarts = _count(environ, "TORCHELASTIC_RESTART_COUNT") if agent else 0
    return Launch(f"{name:014x}", _count(environ, "SLURM_RESTART_COUNT"), agent, restarts)


def _is_edited_since(when: float) -> bool:
    """Return whether the script's code, or a file among its arguments, has changed."""
    # `getattr` would make a lazy module import itself.
    modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    code = (names.get("__file__") for names in modules)
    paths = [file for file in code if isinstance(file, str) and is_the_scripts(file)]
    paths += [word.rpartition("=")[2] for word in sys.argv]
    return any(os.path.isfile(path) and os.path.getmtime(path) > when for path in paths)


class Restarts:
    """A rank's part in a job that can be restarted. Only rank 0 reads the records."""

    def __init__(self, recorder: Recorder, report_dir: str, *, may_refuse: bool) -> None:
        # A helper with a group of its own, such as `async_save`'s, is no attempt of the job.
        is_helper = multiprocessing.current_process().daemon
        self.launch = launch = None if is_helper else find_launch(os.environ, sys.argv)
        self.previous_fault = 0
        self.refusal: Attempt | None = None
        self._report_dir = report_dir
        if launch and not Origin.process_has_trained:  # Else it began in an earlier group.
            Origin(recorder.events, recorder.training)
        if launch and launch.is_restart and recorder.rank == 0 and may_refuse:
            earlier = attempts.before(launch, load_attempts(launch, report_dir))
            self.previous_fault = attempts.last_fault(earlier)
            verdict = attempts.refusal(earlier[-1]) if earlier else None
            if verdict and not _is_edited_since(earlier[-1].began):
                self.refusal = earlier[-1]._replace(
                    launch=launch, ending=attempts.REFUSED, diagnosis=verdict
                )

    def record_refusal(self, run: str) -> None:
        if self.refusal:
            save_attempt(self.refusal._replace(run=run), self._report_dir)
