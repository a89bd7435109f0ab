"""The files of docs/clusters.md do what that page says."""

import http.server
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from jobs import run, run_command, scratch_folder

EXAMPLES = Path(__file__).parents[3] / "examples" / "clusters"
SLURM = {
    "srun": '[[ $* != *torchrun* ]] || { cp finding-1.json "$SAFE_DIST_REPORT_DIR"; exit 7; }',
    "scontrol": '[[ $1 = show ]] && printf "node1\\nnode10\\n" || echo "$*" >> asked',
    "squeue": "echo node5",
}
REQUEUED = ["requeue 42", "update JobId=42 ExcNodeList=node5,node1"]


@pytest.mark.parametrize(
    ("keys", "attempt", "asked"),
    [
        ({"retry": True, "hosts": ["node1.example.org", "$(touch obeyed);*"]}, 0, REQUEUED),
        ({"retry": True, "hosts": []}, 2, REQUEUED[:1]),
        ({"retry": True, "hosts": ["node1"]}, 3, []),
        ({"retry": False, "hosts": ["node1"]}, 0, []),
        ({"retry": None, "hosts": ["node1"]}, 0, REQUEUED[:1]),
        ({"retry": False, "severity": "warning"}, 0, REQUEUED[:1]),
    ],
)
def test_the_slurm_script_requeues_unless_the_fault_will_recur(keys, attempt, asked):
    folder = scratch_folder()
    finding = {"format": 1, "code": "rank-lost", "severity": "error", "culprits": [1]}
    finding |= {"summary": "a headline", "text": "the report `touch obeyed`"}
    (folder / "finding-1.json").write_text(json.dumps(finding | keys))
    (folder / "asked").touch()
    for name, program in SLURM.items():
        (folder / name).write_text(f"#!/bin/bash\n{program}\n")
        (folder / name).chmod(0o755)
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.defpath])
    env = {"PATH": path, "SLURM_JOB_ID": "42", "SLURM_RESTART_COUNT": str(attempt)}
    outcome = run_command(["bash", EXAMPLES / "requeue.sbatch", "t.py"], env=env, folder=folder)
    assert outcome.statuses == [7] and finding["text"] in outcome.output
    assert (folder / "asked").read_text().splitlines() == asked
    assert "obeyed" not in outcome.files


def test_one_rank_posts_to_the_chat_when_rank_0_dies():
    posts = []

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    def body(rank, examples):
        sys.path.append(examples)
        import notify  # noqa: F401

        Path("last-words").touch()
        dist.barrier()
        if rank == 0:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()  # <!channel> ```

    with http.server.HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"CHAT_WEBHOOK": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        outcome = run(body, 3, args=[str(EXAMPLES)], env=env | {"TERMINATION_LOG": "last-words"})
        server.shutdown()
    finding = outcome.finding("rank-lost", [0])
    (post,) = posts
    assert finding["summary"] in post["text"]
    assert "&lt;!channel&gt;" in post["text"] and post["text"].count("```") == 2
    message = json.loads((outcome.folder / "last-words").read_text())
    assert message["retry"] is True and message["hosts"] == finding["hosts"] != []
