"""Kill real models three times under `torchrun --max-restarts`, and compare with stock torch.

python benchmarks/killed_models.py [gpt2] [resnet]

distilgpt2 is downloaded, and trains under Trainer. A new ResNet-18 trains under MMEngine. Both get
random data, save no checkpoint of their own, and run on two gloo ranks. Each kill comes at a seeded
random moment of its step.
"""

import hashlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

STEPS = 10
KILLED_RANKS = {2: 1, 5: 0, 7: 1}
"""By step. An epoch has four."""


class Steps:
    began = 0.0

    @classmethod
    def begin(cls, step):
        rank, took = int(os.environ["RANK"]), time.monotonic() - cls.began
        cls.began += took
        print(f"rank {rank} begins step {step}", flush=True)
        done = Path(f"killed-{step}")
        if os.environ["SAFE_DIST"] == "1" and KILLED_RANKS.get(step) == rank and not done.exists():
            done.touch()
            delay = random.Random(step).uniform(0, min(took, 1))
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()


def print_weights(model):
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        digest.update(value.numpy().tobytes())
    print(f"rank {os.environ['RANK']} has weights {digest.hexdigest()[:16]}", flush=True)


def gpt2():
    import torch
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Kills(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            Steps.begin(state.global_step)

    arguments = transformers.TrainingArguments(
        ".",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50257, (8, 16))]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Kills()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint("."))
    print_weights(model)


def resnet():
    import torch
    from mmengine.hooks import Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner
    from transformers import ResNetConfig, ResNetForImageClassification

    class Classifier(BaseModel):
        def __init__(self):
            super().__init__()
            sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 10}
            self.net = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))

        def forward(self, images, labels, mode):
            return {"loss": self.net(images, labels=labels).loss}

    class Kills(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            Steps.begin(runner.iter)

    torch.cuda.set_device = lambda device: None
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    torch.manual_seed(0)
    model = Classifier()
    Runner(
        model,
        ".",
        train_dataloader={
            "dataset": [(torch.randn(3, 32, 32), row % 10) for row in range(64)],
            "batch_size": 8,
            "sampler": {"type": "DefaultSampler"},
            "collate_fn": {"type": "default_collate"},
        },
        train_cfg={"by_epoch": True, "max_epochs": 3},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.9}},
        param_scheduler={"type": "CosineAnnealingLR", "by_epoch": True},
        default_hooks={"checkpoint": None},
        custom_hooks=[Kills()],
        resume=True,
        randomness={"seed": 0},
        launcher="pytorch",
        env_cfg={"dist_cfg": {"backend": "gloo"}},
        log_level="ERROR",
        cfg={
            "safe_dist": {"rescue": True},
            "model_wrapper_cfg": {"type": "MMDistributedDataParallel", "device_ids": None},
        },
    ).train()
    print_weights(model)


def launch(name, *, killed):
    """Return the digests of the ranks' weights, the steps that rank 0 began, and the output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [f"--max-restarts={len(KILLED_RANKS) * killed}", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", os.path.abspath(__file__), name]
    env = {"SAFE_DIST": str(int(killed)), "SAFE_DIST_RESCUE": str(int(name == "gpt2"))}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | env | {"TMPDIR": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
    if done.returncode:
        sys.exit(done.stdout)
    weights = sorted(re.findall(r"rank (\d) has weights (\w{16})", done.stdout))
    return weights, done.stdout.count("rank 0 begins step"), done.stdout


def main():
    all_equal = True
    for name in sys.argv[1:] or ("gpt2", "resnet"):
        expected, steps, _ = launch(name, killed=False)
        weights, begun, output = launch(name, killed=True)
        saves = re.findall(r"rescued step (\d+) in ([\d.]+s)", output)
        equal = weights == expected and len(weights) == 2 and len(saves) == len(KILLED_RANKS)
        all_equal &= equal
        print(
            f"{name}: {steps} steps, {begun - steps} begun again; rescued "
            f"{', '.join(f'step {step} in {took}' for step, took in saves)}; "
            f"weights {'identical' if equal else f'{weights}, and undisturbed {expected}'}"
        )
    return int(not all_equal)


if __name__ == "__main__":
    sys.exit({"gpt2": gpt2, "resnet": resnet}[sys.argv[1]]() if "RANK" in os.environ else main())
