"""The environment that the tests need before jax is imported."""

import glob
import importlib.util
import os
from pathlib import Path

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"

_has_tpu = glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*")
if importlib.util.find_spec("libtpu") and not _has_tpu:
    # libtpu is here only as a compiler. Without these it looks for a cloud metadata server.
    os.environ.update(
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
os.environ.setdefault("PJRT_NPROC", "8")  # Threads enough to interpret three warpgroups.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # The command would fill the user's.
