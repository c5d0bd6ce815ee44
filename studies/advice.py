"""A change that only the user can decide on, with what it would give."""

from costmodel.specs import Spec

LEAST_GAIN = 0.02  # a smaller one is not worth a line


class Advice(Spec):
    options: str  # the options of `moeplan optimize` that make the change, such as --kv-dtype fp8
    tok_s: float
    gain: float | None  # 0.2 for 20% more; None where nothing keeps the SLOs without it
    chance: float | None = None  # the chance that it really gives more; None where that follows from the change itself
    note: str
