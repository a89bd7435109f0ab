"""This package adapts safe_dist to MMEngine. A config needs two lines:

custom_imports = dict(imports=["safe_dist_mmengine"])
custom_hooks = [dict(type="SafeDistHook", timeout="10m")]
"""

from safe_dist_mmengine._hook import SafeDistHook
from safe_dist_mmengine._runners import SafeDistFlexibleRunner, SafeDistRunner

__all__ = ["SafeDistFlexibleRunner", "SafeDistHook", "SafeDistRunner"]
