"""A Ray cluster on 127.0.0.1 that contacts no other address. Run as a script, this is one node.

`ray start` will not do: even with the dashboard and usage statistics off, the dashboard's process
runs, and asks the clouds' metadata addresses where it is.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray finds its IP by the route to a public one
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",  # or a token may be written into the home folder
}
"""For the nodes, and for any process that joins them, before it imports Ray."""


class Cluster:
    """Use it in `with`. Each node has a current folder of its own, which is empty."""

    def __init__(self, *cpus):
        self._cpus, self._nodes, self.address = cpus, [], ""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            for number, cpus in enumerate(self._cpus):
                os.mkdir(own := os.path.join(home, str(number)))
                node = subprocess.Popen(
                    [sys.executable, os.path.abspath(__file__), home, str(cpus), self.address],
                    cwd=own,
                    env=os.environ | VARIABLES | {"NODE": str(number), "TMPDIR": own},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    start_new_session=True,
                )
                self._nodes.append(stack.enter_context(node))
                stack.callback(self.kill, number)
                self.address = node.stdout.readline().strip()
                assert self.address.startswith("127.0.0.1:")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def kill(self, number):
        """As when its machine fails. Ray's workers end with the node's other processes."""
        if (node := self._nodes[number]).returncode is None:
            os.killpg(node.pid, signal.SIGKILL)
            node.wait()


def serve(home, cpus, head):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    Node.start_api_server = lambda *_, **__: None
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    params = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head or None,
        temp_dir=home,
        num_cpus=int(cpus),
        num_gpus=0,
        resources={"TPU": 0},  # to learn a TPU's kind, Ray would ask a metadata address
        memory=2**30,
        object_store_memory=80 * 2**20,
        plasma_directory=home,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        _system_config=None if head else quick,
    )
    print(Node(params, head=not head, spawn_reaper=False).gcs_address, flush=True)
    sys.stdin.read()  # until the process that started it ends


if __name__ == "__main__":
    serve(*sys.argv[1:])
