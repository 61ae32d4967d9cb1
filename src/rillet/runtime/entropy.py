"""Seeds for the random operators that a model does not seed itself."""

import random

_source: random.Random = random.SystemRandom()


def next_seed() -> int:
    return _source.getrandbits(63)


def repeat_from(seed: int) -> None:
    """Programs that first run after this draw the same numbers in every process."""
    global _source
    _source = random.Random(seed)
