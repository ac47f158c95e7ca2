"""The valid ranges of numeric settings, as annotations that `training.config` checks."""

import math
from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class Range:
    """The finite numbers from `minimum` to `maximum`. An open bound is excluded."""

    minimum: float = 0
    maximum: float = math.inf
    min_open: bool = False
    max_open: bool = False
    multiple_of: int | None = None

    def __contains__(self, value: float) -> bool:
        is_above = value > self.minimum if self.min_open else value >= self.minimum
        is_below = value < self.maximum if self.max_open else value <= self.maximum
        return is_above and is_below and abs(value) < math.inf and not (self.multiple_of and value % self.multiple_of)

    def __str__(self) -> str:
        conditions = [f"{'above' if self.min_open else 'at least'} {self.minimum}"]
        conditions += [f"{'below' if self.max_open else 'at most'} {self.maximum}"] * (self.maximum < math.inf)
        conditions += [f"a multiple of {self.multiple_of}"] * bool(self.multiple_of)
        return " and ".join(conditions)


PositiveInt = Annotated[int, Range(1)]
PositiveFloat = Annotated[float, Range(min_open=True)]
Probability = Annotated[float, Range(0, 1)]
ProperFraction = Annotated[float, Range(0, 1, max_open=True)]
