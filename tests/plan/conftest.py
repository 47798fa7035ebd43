"""Fixtures for the planner's tests: an empty graph to build on, and a seeded random number generator."""

import numpy as np
import pytest

import shoal as sh


@pytest.fixture
def graph():
    return sh.Graph()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
