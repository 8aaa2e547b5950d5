"""Marks for the cases that the quick run, or CI, leaves out."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def exhaustive(*values, **options):
    """A case of a slow test that CI leaves out."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def long_to_interpret(*values):
    return pytest.param(*values, marks=pytest.mark.long_to_interpret)


def each_family(*in_ci, among):
    """Runs a test for each `name`. Those not `in_ci` are exhaustive."""
    return pytest.mark.parametrize("name", [name if name in in_ci else exhaustive(name) for name in among])
