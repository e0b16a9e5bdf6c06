"""`remedies = "all"` named three remedies in release 0.2.0. A study that was begun with them resumes with them."""

from vlmcount_lab.remedies import BUILT_IN

_ORIGINAL_REMEDIES = ("split", "vote", "lines")

type _Remedies = tuple[str, ...] | None


def get_resumed_remedies(requested: _Remedies, recorded: _Remedies) -> _Remedies:
    return recorded if (requested, recorded) == (tuple(BUILT_IN), _ORIGINAL_REMEDIES) else requested
