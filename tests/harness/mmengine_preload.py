"""Imports MMEngine's runners in a process whose forks can still use CUDA."""

import os
from unittest import mock

# The import calls torch.cuda.is_available(), which would otherwise start CUDA's driver.
with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
    import mmengine.runner  # noqa: F401
