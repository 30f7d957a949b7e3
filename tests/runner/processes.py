"""Child processes that do not outlive their test."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

KIMI_K3 = [sys.executable, "-m", "kimi_k3_vl.cli.main"]

# Open MPI refuses to run as root, or to start more ranks than there are cores, without these.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def mpiexec(processes):
    path = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    assert path, "no mpiexec: install the test extra"
    return [path, "-n", str(processes)]


@contextmanager
def started(command):
    """Its output and its errors are both on `stdout`."""
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | _OPEN_MPI | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()  # an MPI launcher's ranks end when it does
