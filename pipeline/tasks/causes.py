"""Counts why rows failed, to name the commonest cause."""

import re
from collections import Counter
from collections.abc import Iterable

_PARTICULARS = re.compile(r"""(?<!\w)('[^']*'|"[^"]*")|\d+""")  # a row's own cells and numbers


class Causes:
    def __init__(self, reasons: Iterable[str] = ()) -> None:
        self._counts, self._examples = Counter[str](), dict[str, str]()
        self.add(reasons)

    def add(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            self._counts[cause := _PARTICULARS.sub("", reason)] += 1
            self._examples.setdefault(cause, reason)

    def __len__(self) -> int:
        return self._counts.total()

    def commonest(self) -> str:
        ((cause, count),) = self._counts.most_common(1)
        return f"The commonest cause, in {count:,} of {len(self):,}: {self._examples[cause]}"
