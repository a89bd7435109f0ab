"""An ordinary MMEngine script. Only config.py mentions safe_dist.

torchrun --nproc-per-node 2 examples/mmengine/train.py
"""

from pathlib import Path

import torch
from mmengine import Config
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS
from mmengine.runner import Runner


@DATASETS.register_module()
class Points(torch.utils.data.TensorDataset):
    def __init__(self, count):
        x = torch.linspace(-1, 1, count).unsqueeze(1)
        super().__init__(x, 3 * x + 1)


@MODELS.register_module()
class Line(BaseModel):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1, 1)

    def forward(self, x, y, mode):
        errors = (self.linear(x) - y).square()
        return {"loss": errors.mean()} if mode == "loss" else errors.flatten().tolist()


@METRICS.register_module()
class MeanError(BaseMetric):
    default_prefix = "line"

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return {"error": sum(results) / len(results)}


def run_on_cpus(cfg):
    """MMEngine takes a GPU for granted in a distributed run."""
    torch.cuda.set_device = lambda device: None
    cfg.env_cfg = dict(dist_cfg=dict(backend="gloo"))
    cfg.model_wrapper_cfg = dict(type="MMDistributedDataParallel", device_ids=None)


if __name__ == "__main__":
    cfg = Config.fromfile(Path(__file__).with_name("config.py"))
    if not torch.cuda.is_available():
        run_on_cpus(cfg)
    Runner.from_cfg(cfg).train()
    torch.distributed.destroy_process_group()
