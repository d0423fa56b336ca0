"""Differences whose cause is in MindSpore, and which splitting the kernel cannot show."""

import re

# A pattern for "FLAGS: CASE: STATUS DETAIL", and the cause.
_KNOWN = ()


def known_cause(flags, case, finding):
    return next((cause for pattern, cause in _KNOWN if re.search(pattern, f"{flags}: {case}: {finding}")), None)
