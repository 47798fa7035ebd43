"""Tests of reading a cluster file: the JSON description of machines and links that `shoal plan` takes."""

import json

import pytest
from planner_fixtures import device

import shoal as sh
from shoal.plan.cost.cluster_file import describe, read_machines
from shoal.plan.cost.hardware import GemmTiming, LinkProfile, Machine

PLAIN = {"memory": "2 GiB", "gflops": 100, "gigabytes_per_second": 20}
LINK = {"latency_seconds": 0.001, "gigabytes_per_second": 1}


@pytest.fixture
def read(tmp_path):
    def read(document, encoding="utf-8"):
        text = document if isinstance(document, str) else json.dumps(document, indent=1, ensure_ascii=False)
        (tmp_path / "machines.json").write_text(text, encoding, newline="\r\n")
        return read_machines(tmp_path / "machines.json")

    return read


def test_counts_and_the_three_ways_to_give_links(read):
    radio = {"latency_seconds": 0.004, "gigabytes_per_second": 0.02, "calibration": "uncalibrated"}
    machines = [PLAIN | {"name": "a"}, PLAIN | {"name": "b", "count": 2}, PLAIN | {"link": radio}]
    links = [{"between": ["b 2", "a"], "latency_seconds": 0, "gigabytes_per_second": 9}]
    cluster = read({"machines": machines, "link": LINK, "links": links})
    assert [x.name for x in cluster.machines] == ["a", "b 1", "b 2", "rank 3"]
    assert cluster.machines[0] == Machine("a", 2 << 30, device(100, 20, "default"))
    assert cluster.link(1, 2) == cluster.link(0, 1) == LinkProfile(0.001, 1, "default")
    assert (cluster.link(0, 2), cluster.link(3, 1)) == (LinkProfile(0, 9, "default"), LinkProfile(**radio))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_and_windows_write_them(read, encoding):
    entry = {"name": " Büro ", "memory": "1.5gb", "gflops": "1e2", "gigabytes_per_second": 20, "threads": 2.0}
    (machine,) = read([entry | {"host": None}], encoding).machines
    assert machine == Machine("Büro", 1_500_000_000, device(100, 20, "default", threads=2))


def test_what_calibration_prints_reads_back(read):
    machine = Machine("gpu", 1 << 33, device(name="cuda:0", samples=(GemmTiming("half", 1, 2, 3, 4.5),)))
    assert read([describe(machine)]).machines == (machine,)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("{", "not valid JSON.*line 1"),
        ("[" * 100_000, "not valid JSON"),
        ('{"link": 1, "link": 2}', "'link' appears twice"),
        ("3", "expected an object"),
        ([], "one or more machines"),
        ([PLAIN | {"gflop": 1}], "machine 1: the key 'gflop' is unknown: did you mean 'gflops'"),
        ([PLAIN, {"memory": "1 GB"}], "machine 2: Object missing required field `gflops`"),
        ([PLAIN | {"gflops": "1,5"}], r"Expected `float`, got `str` - at `\$.gflops`"),
        ([PLAIN | {"threads": 10**400}], r"Expected `int`.* at `\$.threads`"),
        ([PLAIN | {"memory": 16}], "memory is 16: write it with its unit"),
        ([PLAIN | {"memory": "1.234 GB"}], "write it with its unit"),
        ([PLAIN | {"count": 10**9}], "from 1 to 1024 machines"),
        ([PLAIN | {"name": "a"}] * 2, "two machines are called 'a'"),
        ([PLAIN] * 2, "nothing links 'rank 1' to 'rank 0'"),
        ({"machines": [PLAIN], "links": [LINK | {"between": ["rank 0", "x"]}]}, "no machine is called 'x'"),
    ],
    ids=lambda item: str(item)[:20],
)
def test_errors_name_the_bad_entry(read, document, message):
    with pytest.raises(sh.ShoalError, match=f"cannot read the machines in .*{message}"):
        read(document)
