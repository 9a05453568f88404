"""One random graph at many sizes. A missing guard lets a Program serve a call that it does not suit."""

from unittest.mock import patch

import numpy as np

from graphc.execute.programs import Programs
from tests.fuzz import poison
from tests.fuzz.batch import Batch

_CALLS, _MOST_PLANNED = 24, 4


class _TooManyPrograms(Exception):
    pass


class Walk(Batch):
    """A new Program takes a compiler's time. So after a few, only calls that the old ones serve are made."""

    def __init__(self, seed, device):
        super().__init__([seed], device)
        self._twin, self._planned = Batch([seed], device), 0

    def check(self, resized=True):
        (case,), served = self.cases, None
        self._call([first := case.first()], poison.NAN)
        for number in range(_CALLS):
            # The first call changes every size, so that the second Program has few compiled in.
            call = case.redrawn(
                True, share=0.6 if number else 1, least=0 if number else 2, apart=number % 4 == 3
            )
            if isinstance(call.expected, Exception):
                self._must_fail([first], case, call)
            elif self._is_served(call):
                self.counts["served"] += 1
                served = call
        if served:
            self._compare_bits(served)
        return self.faults

    def _is_served(self, call):
        """Makes the call, and says whether it needed no new Program."""
        add, before = Programs._added, self._planned

        def counted(programs, *arguments):
            if before == _MOST_PLANNED:
                raise _TooManyPrograms
            self._planned = before + 1
            return add(programs, *arguments)

        try:
            with patch.object(Programs, "_added", counted):
                self._call([call], poison.HUGE)
        except _TooManyPrograms:
            return False
        return self._planned == before

    def _compare_bits(self, call):
        """With those of a function that has seen no other shapes."""
        ours, fresh = (batch.function(*batch._arguments([call])) for batch in (self, self._twin))
        if not all(
            np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in zip(ours, fresh, strict=True)
        ):
            self.faults.append((self.cases[0].seed, "the bits depend on which shapes came before"))
