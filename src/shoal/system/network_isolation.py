"""Runs a child process in a Linux network namespace that has only the loopback interface."""

import os
import shutil
import subprocess
from collections.abc import Sequence


def loopback_only(command: Sequence[str]) -> list[str]:
    """Wrap `command` to run in its own network namespace, or return it as is if the user cannot make one.

    This keeps Open MPI's launcher off the network. The launcher binds a port on every interface, and if told
    to use only loopback, it refuses to start on any machine that has another interface.
    """
    if shutil.which("unshare"):
        privilege = ["--map-root-user"] if os.geteuid() else []
        script = 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"'
        prefix = ["unshare", *privilege, "--net", "sh", "-c", script, "sh"]
        if not subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
            return [*prefix, *command]
    return list(command)
