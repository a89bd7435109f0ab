"""The faults that NCCL's `WARN` and "Last error" lines point to, and their usual cures."""

import re
from typing import NamedTuple

from ..evidence import Event
from .case import ALL_LOGS, RERUN

_INTERFACE = "set NCCL_SOCKET_IFNAME to the interface that joins the machines"
_WITHOUT_IB = "NCCL_IB_DISABLE=1 avoids InfiniBand, at a cost in speed"


class Fault(NamedTuple):
    """A known NCCL fault, with the pattern of its message."""

    pattern: str
    cause: str
    cure: str
    retry: bool | None = False
    is_local: bool = True
    """Whether the machine that warns has the fault. If not, a peer may have ended first."""
    is_stated: bool = False
    """Whether the line states the cause, so that the headline needs no "likely"."""


OUT_OF_GPU_MEMORY = Fault(
    r"failure (?:\d+ )?'out of memory'|Failed to CUDA [cm]alloc",
    "the GPU had no memory left for NCCL's buffers",
    "leave NCCL room: lower the batch size or the cache's share, or create the groups first; and "
    "see in nvidia-smi who else uses that GPU",
    retry=None,
    is_stated=True,
)
PEER_CLOSED = Fault(
    r"closed by remote|reset by peer|Broken pipe",
    "a peer ended first",
    ALL_LOGS,
    retry=True,
    is_local=False,
)

# The first that fits wins, so causes stand before the failures that they lead to.
_FAULTS = (
    Fault(
        r"(?:/dev/shm|shared memory|posix_fallocate).*No space left",
        "/dev/shm is full",
        "enlarge /dev/shm: docker --shm-size or --ipc=host, or in Kubernetes an emptyDir with "
        "medium: Memory",
        is_stated=True,
    ),
    Fault(
        r"Too many open files",
        "the process ran out of file descriptors",
        "raise the limit (ulimit -n)",
        is_stated=True,
    ),
    Fault(
        r"attaching to shared memory|Could not open /dev/shm|shm_open.*No such file",
        "a peer's segment in /dev/shm was gone",
        "give the machine's ranks one /dev/shm (docker --ipc=host), and turn off systemd's "
        "RemoveIPC; or see whether that peer failed first",
        retry=None,
        is_local=False,
    ),
    Fault(
        r"(?:creating|create|extend|map).{0,40}(?:/dev/shm|shared memory)|/dev/shm/nccl"
        r"|posix_fallocate",
        "shared memory is too small",
        "enlarge /dev/shm (docker --shm-size or --ipc=host)",
    ),
    Fault(
        r"Failed to CUDA host alloc|Failed to malloc",
        "NCCL could not allocate or pin host memory",
        "free host memory, and raise the limit on locked memory (ulimit -l unlimited)",
        retry=None,
    ),
    Fault(
        r"NVLink SHARP|NVLS.{0,40}(?:fail|error)|system not yet initialized",
        "the NVSwitch fabric is not set up",
        "check nvidia-fabricmanager on that machine; NCCL_NVLS_ENABLE=0 avoids NVLink SHARP",
        retry=None,
    ),
    Fault(
        r"driver version|[Dd]river is|Driver/library version|unsupported toolchain",
        "the driver does not fit this build",
        "update the driver, or install a torch built for an older CUDA; after an update, reboot",
    ),
    Fault(
        r"no kernel image|invalid device function|named symbol not found",
        "this build of NCCL does not support the GPU",
        "install a torch and NCCL that were built for this GPU and its CUDA",
    ),
    Fault(
        r"peer access is not supported|failed to peer with|cudaIpc\w+ failed|peer mapping res",
        "peer-to-peer access between the GPUs failed",
        "try NCCL_P2P_DISABLE=1; if that helps, check ACS, the IOMMU and the container's devices",
    ),
    Fault(
        r"illegal memory access|device-side assert|launch failure|illegal instruction",
        "an earlier kernel had failed, and NCCL only noticed",
        "rerun with CUDA_LAUNCH_BLOCKING=1 to find the line at fault",
        retry=None,
    ),
    Fault(
        r"busy or unavailable",
        "the GPU is in exclusive mode and taken, or has failed",
        "see in nvidia-smi who holds it, and give each rank its own GPU with set_device",
        retry=None,
    ),
    OUT_OF_GPU_MEMORY,
    Fault(
        r"Cuda failure (?!.*driver shutting down)",
        "a CUDA call inside NCCL failed",
        "check that the driver is new enough for this NCCL; then try NCCL_CUMEM_HOST_ENABLE=0, "
        "NCCL_NVLS_ENABLE=0 and NCCL_P2P_DISABLE=1, one at a time",
        retry=None,
        is_stated=True,
    ),
    Fault(
        r"Could not find NET with id|[Nn]o transport found",
        "NCCL found no route between the GPUs and the network",
        "check NCCL_IB_HCA and any NCCL_TOPO_FILE, and that the container sees the adapters",
    ),
    Fault(
        r"nvml\w+\(.{0,40}\) failed",
        "NCCL could not query a GPU through NVML",
        "check that nvidia-smi works there, inside the container; look for Xid lines in dmesg",
        retry=None,
    ),
    Fault(
        r"Mismatched NCCL version",
        "the ranks run different versions of NCCL",
        "install the same torch and NCCL on every machine",
        is_stated=True,
    ),
    Fault(
        r"Bootstrap Root : (?:mismatch|rank)",
        "the ranks disagree on the group's size or their numbers",
        "give every process the same WORLD_SIZE and its own RANK",
    ),
    Fault(
        r"[Mm]essage truncated|collective mismatch",
        "the ranks made unequal calls, or have different NCCL settings",
        RERUN,
    ),
    Fault(
        r"ibv_(?:reg_\w*mr|create_)\w* failed",
        "InfiniBand could not pin memory",
        "raise the limit on locked memory (ulimit -l unlimited, docker --ulimit memlock=-1)",
    ),
    Fault(
        r"ibv_modify_qp failed|incompatible (?:devices|with the local)",
        "the InfiniBand or RoCE ports cannot reach each other",
        f"choose working ports of one kind with NCCL_IB_HCA, and check NCCL_IB_GID_INDEX; "
        f"{_WITHOUT_IB}",
        retry=None,
    ),
    Fault(
        r"async fatal event",
        "an InfiniBand adapter reported a fatal error",
        "check ibstat and dmesg on that machine, and restart without it",
        retry=True,
    ),
    Fault(
        r"[Nn]o (?:socket |IP |usable listening )?interface found",
        "NCCL found no network interface to use",
        f"{_INTERFACE}; it has to exist on each of them (ip -br addr)",
        is_stated=True,
    ),
    Fault(
        r"[Nn]etwork \S+ not found|Failed to initialize any NET plugin",
        "the network that NCCL_NET asks for is not available",
        "unset NCCL_NET, or install that plugin and its devices in the container",
    ),
    Fault(
        r"CUDA graph",
        "NCCL refused a call during the capture of a CUDA graph",
        "update NCCL and the driver, or keep the call out of the capture",
    ),
    Fault(
        r"Got completion|Got CQE with error",
        "an InfiniBand or RoCE transfer failed, over a bad link or to a dead peer",
        f"{ALL_LOGS}; if no rank failed earlier, check ibstat and test the link with ib_write_bw; "
        "if it never worked, check NCCL_IB_HCA and NCCL_IB_GID_INDEX",
        retry=True,
        is_local=False,
    ),
    Fault(
        r"[Cc]onnect to(?!.*retrying).*(?:failed|exceeded)|No route to host"
        r"|socket\w{1,10}Connect\w{0,10}: .*exceeded",
        "NCCL chose an interface that its peer cannot reach, or the peer had ended",
        f"{_INTERFACE}, and let the firewall pass all ports between them",
        retry=None,
        is_local=False,
    ),
    PEER_CLOSED,
)


def named_fault(details: list[Event]) -> tuple[Fault, list[Event]] | None:
    """Return the likeliest first cause among NCCL's lines, and the lines that show it."""
    for fault in _FAULTS:
        search = re.compile(fault.pattern).search
        if lines := [detail for detail in details if search(detail["text"])]:
            return fault, lines
    return None
