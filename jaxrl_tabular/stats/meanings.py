"""What is known about a metric beyond its numbers."""

from dataclasses import dataclass


class UnknownDirectionError(ValueError):
    """Runs must be ranked, and nothing says which way."""


@dataclass(frozen=True)
class Meaning:
    label: str | None = None
    higher_is_better: bool | None = None
    is_length: bool = False  # A capped run would have been longest, whether that is good or bad.
    has_optimum: bool = False  # Whether the coordinate `optimal_value` is its best
    has_tolerance: bool = False  # Whether `policy_value_tolerance` bounds its numerical error

    def direction(self, higher_is_better: bool | None) -> int:
        """1 if higher is better, and otherwise -1. The caller's word comes first."""
        higher = self.higher_is_better if higher_is_better is None else higher_is_better
        if higher is None:
            raise UnknownDirectionError(
                f"say whether more {self.label or 'of this value'} is better, with "
                "higher_is_better=True or False; that is known only for a built-in metric as "
                "sweep, merge or load_results gave it, or a selection from it, and not after "
                "arithmetic"
            )
        return 1 if higher else -1


_BUILT_IN = (
    Meaning("policy_value", higher_is_better=True, has_optimum=True, has_tolerance=True),
    Meaning("reward", higher_is_better=True),
    Meaning("episode_return", higher_is_better=True),
    Meaning("value_error", higher_is_better=False),
    Meaning("rms_error", higher_is_better=False),
    Meaning("regret", higher_is_better=False),
    Meaning("rmspbe", higher_is_better=False),
    Meaning("rmsve", higher_is_better=False),
    Meaning("steps", is_length=True),
    Meaning("episode_length", is_length=True),
)


def meaning_of_metric(name: str, *, is_built_in: bool) -> Meaning:
    """A user's metric may have the name of a built-in one that the sweep does not record."""
    if not is_built_in:
        return Meaning(name)
    return next((meaning for meaning in _BUILT_IN if meaning.label == name), Meaning(name))
