"""Keeping a child process off the network, on Linux."""

import os
import shutil
import subprocess
from collections.abc import Sequence


def loopback_only(command: Sequence[str]) -> list[str]:
    """`command` in a network namespace of its own, where the system lets this user make one.

    Open MPI's launcher binds a port on every interface, and no setting stops it. Told to use only loopback,
    it refuses to start on any machine that has another interface.
    """
    if shutil.which("unshare"):
        privilege = ["--map-root-user"] if os.geteuid() else []
        script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
        prefix = ["unshare", *privilege, "--net", "sh", "-c", script, "sh"]
        if not subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
            return [*prefix, *command]
    return list(command)
