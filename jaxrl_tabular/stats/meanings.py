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
