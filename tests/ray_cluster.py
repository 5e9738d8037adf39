"""A real Ray cluster for the tests: a head with no CPUs, and worker nodes, all on loopback.

This file also runs as the process that owns the nodes. It takes commands on stdin, and stops them when that closes.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes Ray use loopback and look for no other address
    "RAY_AUTH_MODE": "token",
}
_QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


class Cluster:
    def __init__(self, directory):
        self.env = _ENVIRONMENT | {"RAY_TMPDIR": directory, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.owner = subprocess.Popen([sys.executable, __file__], env=os.environ | self.env, cwd=directory, **pipes)
        self.address = self._answer()

    def add_node(self, **env):
        """Its number."""
        return self._ask("add", env)

    def kill_node(self, number):
        self._ask("kill", number)

    def _ask(self, *command):
        print(json.dumps(command), file=self.owner.stdin, flush=True)
        return self._answer()

    def _answer(self):
        return json.loads(self.owner.stdout.readline())


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as directory:  # short, for its sockets
        cluster = Cluster(directory)
        try:
            yield cluster
        finally:
            cluster.owner.communicate(timeout=120)


def _own_nodes():
    from unittest import mock

    from ray import cluster_utils
    from ray._private.node import Node

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    place = {"node_ip_address": "127.0.0.1", "include_log_monitor": False, "no_monitor": True}
    # Even with the dashboard and usage statistics off, the head's API server asks the clouds' metadata services where
    # it is running. No setting stops that, so it is never started.
    with mock.patch.object(Node, "start_api_server"):
        head = place | {"num_cpus": 0, "include_dashboard": False, "_system_config": _QUICK_TO_NOTICE}
        cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=head)
    nodes = []
    try:
        print(json.dumps(cluster.address), file=answers)
        for command, argument in map(json.loads, sys.stdin):
            if command == "add":
                with mock.patch.dict(os.environ, argument):
                    nodes.append(cluster.add_node(num_cpus=1, **place))
            else:
                cluster.remove_node(nodes[argument], allow_graceful=False)
            print(len(nodes) - 1, file=answers)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _own_nodes()
