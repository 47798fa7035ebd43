"""Tests of hardware profiles: which may be compared, matmul speed by shape, and links through rank 0."""

import dataclasses
import math

import pytest
from planner_fixtures import ETHERNET, FAST, device, machine

from shoal.plan.cost.hardware import Cluster, GemmTiming, LinkProfile, why_unranked


def test_measured_and_default_profiles_are_ranked_and_a_guess_is_not():
    for calibration, reason in (("measured", None), ("default", None), ("uncalibrated", "is uncalibrated")):
        assert why_unranked(device(1e6, 1e6, calibration)) == reason
        assert why_unranked(LinkProfile(0, 1e6, calibration)) == reason


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf, 1e300, 1e-300])
def test_a_rate_that_is_not_finite_and_positive_is_not_ranked(bad):
    fields = ["gflops", "gigabytes_per_second", "copy_gigabytes_per_second", "elementwise_gflops"]
    invalid = [dataclasses.replace(device(), **{field: bad}) for field in fields]
    invalid += [device(samples=(GemmTiming("float32", 1, 1, 1, bad),)), LinkProfile(0, bad, "measured")]
    assert all("has a rate of" in why_unranked(profile) for profile in invalid)


def test_absurd_delays_sizes_and_sample_counts_are_not_ranked():
    assert "delay" in why_unranked(device(dispatch_seconds=-1))
    assert "delay" in why_unranked(LinkProfile(math.nan, 1, "measured"))
    assert "below 1" in why_unranked(device(samples=(GemmTiming("half", 0, 1, 1, 5),)))
    assert "more than 256" in why_unranked(device(samples=(GemmTiming("half", 1, 1, 1, 5),) * 257))


def test_the_speed_of_a_matmul_passes_through_the_samples_and_lies_between_them():
    samples = [
        ("float32", 16, 1024, 1024, 60),
        ("float32", 256, 1024, 1024, 100),
        ("int8", 256, 1024, 1024, 170),
    ]
    profile = device(samples=tuple(GemmTiming(*each) for each in samples))
    for kind, *shape, gflops in samples:
        assert profile.gflops_at(*shape, kind) == pytest.approx(gflops)
    assert profile.gflops_at(64, 1024, 1024) == pytest.approx(math.sqrt(60 * 100))
    assert profile.gflops_at(256, 1024, 1024, "convolution") == pytest.approx(100)
    assert profile.gflops_at(1, 1024, 1024) < 10, "one row is bound by memory"


def test_ranks_with_no_link_go_through_rank_0_and_the_worse_calibration_counts():
    default = dataclasses.replace(FAST, calibration="default")
    star = Cluster((machine(),) * 4, {(0, 1): default, (2, 0): ETHERNET})
    assert star.link(2, 1) == LinkProfile(pytest.approx(2.02e-4), 0.11, "default")
    assert [star.why_unranked(rank) for rank in range(4)] == [None, None, None, "its link is uncalibrated"]
