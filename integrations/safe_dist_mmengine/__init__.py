"""Adapt safe_dist to MMEngine. A config needs one line, which loads it:

safe_dist = dict(timeout="10m")
"""

from safe_dist_mmengine._hook import SafeDistHook
from safe_dist_mmengine._runners import SafeDistFlexibleRunner, SafeDistRunner

__all__ = ["SafeDistFlexibleRunner", "SafeDistHook", "SafeDistRunner"]
