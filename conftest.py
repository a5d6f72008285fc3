"""The names that every docstring example may use without importing them."""

import numpy as np
import pytest

import tape


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(np=np, tape=tape, Graph=tape.Graph, Tensor=tape.Tensor)
