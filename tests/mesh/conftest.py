"""Fixtures that start meshes and nodes."""

import mesh_processes
import pytest

from shoal import mesh

start = mesh_processes.start


@pytest.fixture(scope="module")
def mesh3():
    """A mesh of three ranks: a coordinator in this process, and two local nodes."""
    with mesh.connect(3, local=True, threads=1) as ranks:
        yield ranks


@pytest.fixture
def node(start, tmp_path):
    """A function that starts a node for the coordinator that `node.connect` creates.

    With `own_cache`, the node has a separate cache folder.
    """
    (address,) = mesh_processes.free_addresses(1)

    def node(name, *options, token=mesh_processes.TOKEN, own_cache=False):
        command = [*mesh_processes.SHOAL, "node", f"--peers={address}", f"--token={token}", f"--name={name}"]
        environment = {"SHOAL_CACHE_DIR": tmp_path / name} if own_cache else {}
        return start([*command, *options, "--threads=1"], environment)

    def connect(world, **options):
        return mesh.connect(
            world, **{"peers": address, "token": mesh_processes.TOKEN, "threads": 1} | options
        )

    node.address, node.connect = address, connect
    return node
