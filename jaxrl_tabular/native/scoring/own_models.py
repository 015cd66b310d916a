"""Scores runs that each have a model of their own, or a lone run."""

from jaxrl_tabular.compiler.routines import Floats, filled, ints, scratch
from jaxrl_tabular.native.chains.reading import Table, read
from jaxrl_tabular.native.scoring.criteria import Criterion, solve_alone
from jaxrl_tabular.native.scoring.iteration import can_iterate, iterate
from jaxrl_tabular.native.scoring.models import Elimination, Models
from jaxrl_tabular.native.scoring.runs import Runs, discounted_shares
from jaxrl_tabular.native.scoring.widths import OneLane


def score_in_own_models(
    models: Models,
    criterion: Criterion,
    elimination: Elimination,
    all_runs: Runs,
    first: int,
    most: int,
) -> bool:
    runs = all_runs.part(models.tables, first, most)
    which, count = ints(runs.count), 0
    for run in range(runs.count):
        table, start = models.table(first + run, criterion), models.start(first + run)
        if not runs.has_value(table, run):
            continue
        if runs.is_shared[run] > 0:
            which[count], count = run, count + 1
            continue
        with scratch():
            if not _iterated(table, start, runs, run):
                runs.value[run] = solve_alone(table, start, criterion, runs, run)
    elimination.score(models, criterion, runs, first, which, count)
    return True


def _iterated(table: Table, start: Floats, runs: Runs, run: int) -> bool:
    """Gives whether that found the run's value."""
    if not can_iterate(table.discount, table.actions):
        return False
    rows, which = read(table), filled(ints(1), 1, run)
    return iterate(rows, discounted_shares(rows), start, runs, which, 1, OneLane()) == 0
