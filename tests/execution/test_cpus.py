"""How many workers a job takes, under a container's quota and under a limit on address space."""

import os
import subprocess

import pytest
from support import PROSE, TOKCLI, call

from tokcli.execution.threads import usable_cpus


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("5:memory:/a\n4:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_the_quota_of_a_control_group(membership, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content and content + "\n")
    assert usable_cpus(str(tmp_path), str(tmp_path / "membership")) == expected


def test_many_jobs_in_little_address_space(trained, tmp_path):
    (text := tmp_path / "a.txt").write_bytes(PROSE.read_bytes() * (20_000_000 // PROSE.stat().st_size))
    arguments = ["encode", text, "-t", trained, "-q", "-o"]
    limited = ["sh", "-c", 'ulimit -v 1000000 && exec "$@"', "sh", *TOKCLI, *arguments, tmp_path / "a.bin", "-j", "16"]
    result = subprocess.run(limited, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    call(*arguments, tmp_path / "b.bin", "-j", 1)
    assert (tmp_path / "a.bin").read_bytes() == (tmp_path / "b.bin").read_bytes()
