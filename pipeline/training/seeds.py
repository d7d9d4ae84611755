"""Randomness is derived, not saved: each use has a seed that follows from the job's."""

from preprocess.storage import fingerprint


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """32 bits, which is all that torch's and NumPy's Mersenne twisters take."""
    return int(fingerprint([seed, purpose, *counters])[:8], 16)
