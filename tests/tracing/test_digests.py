"""What tells one graph from another in the cache."""

import numpy as np

from rillet.graph import Graph, Scope
from rillet.ops import constant
from rillet.tracing.digests import Digest


def test_constants_of_objects_are_told_apart_by_their_contents():
    def fingerprint(*words):
        with Scope():
            return Digest(Graph.close([], {"y": constant(np.array(words, object))})).fingerprint

    assert fingerprint(b"one", b"two") == fingerprint(b"one", b"two") != fingerprint(b"one", b"three")
