"""Nature's choice at some values makes an ordinary MDP. At the answer, it has the same values."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_tabular.core.machine import require_memory
from jaxrl_tabular.core.numerics import unit_roundoff
from jaxrl_tabular.core.structs import Struct
from jaxrl_tabular.model.mdp import MDP
from jaxrl_tabular.model.storage import Lists
from jaxrl_tabular.model.storage.lists import BYTES_TO_LIST
from jaxrl_tabular.model.storage.padded import Padded
from jaxrl_tabular.model.storage.protocol import Row
from jaxrl_tabular.model.storage.ragged import Ragged
from jaxrl_tabular.xla.model import as_pairs
from jaxrl_tabular.xla.robust import pairs
from jaxrl_tabular.xla.robust.nature import Nature


class Ambiguous(Struct):
    mdp: MDP
    nature: Nature

    def linearised(self, moved: "Ambiguous", values: Array) -> tuple[MDP, MDP]:
        """The ordinary model at these values, and its tangent if this one's is `moved`.

        The returns that nature sees stay as they are, which the envelope theorem allows.
        """
        return jax.jvp(lambda x: _worst_model(x.mdp, x.nature, self.mdp, values), (self,), (moved,))


def _worst_model(mdp: MDP, nature: Nature, seen: MDP, values: Array) -> MDP:
    """Nature chooses for the rewards and the discount of the model that is `seen`."""
    lost, available = values == -np.inf, mdp.available
    outlook = nature.outlook(as_pairs(jnp.where(lost, 0, values)), seen.discount, 0, lost=lost)
    jobs, shown = (nature.jobs(x.storage, outlook, unit_roundoff(values)) for x in (mdp, seen))
    count = sum(len(job.pairs) * job.width for job in jobs)
    require_memory(4 * BYTES_TO_LIST * count, f"a derivative over {count:,} outcomes")

    def chosen(job: pairs.Job, other: pairs.Job, place: Array) -> Row:
        state, action = job.pair(place)
        row, is_used = pairs.outcomes(job, state, action), available[state, action]
        returns = pairs.returns_of(other, state, pairs.outcomes(other, state, action))
        probability = pairs.choice(job, state, action, row.probability, returns).distribution
        # A pair stays ruled out. An outcome that gets no mass must still lead somewhere.
        return Row(
            next_state=jnp.clip(row.next_state, 0, mdp.num_states - 1),
            probability=jnp.where(is_used, probability, 0),
            reward=jnp.where(is_used, row.reward, -np.inf),
            terminated=row.terminated,
        )

    parts = [
        jax.vmap(chosen, (None, None, 0))(job, other, jnp.arange(len(job.pairs), dtype=jnp.int32))
        for job, other in zip(jobs, shown, strict=True)
    ]
    return mdp._changed(storage=_listed(mdp, nature, parts))


def ending_in_terminals(mdp: MDP) -> MDP:
    """Nature's target may be a state with no legal action, in which no episode can go on."""
    lists = mdp.storage.listed()
    ends = lists.terminated | ~mdp.legal.any(axis=1)[lists.next_state]
    return mdp._changed(storage=lists.replace(terminated=ends))


def _listed(mdp: MDP, nature: Nature, parts: list[Row]) -> Lists:
    storage, pairs = mdp.storage, mdp.legal.shape
    if nature.is_whole:
        return Padded(**{name: x.reshape(*pairs, -1) for name, x in parts[0]._asdict().items()})
    assert isinstance(storage, Ragged)
    added, count = 1 if nature.goes_anywhere else 0, mdp.legal.size
    offsets = storage.offsets + added * jnp.arange(count + 1, dtype=jnp.int32)
    size = len(storage.pair) + added * count
    flat = [jnp.zeros(size, x.dtype) for x in parts[0]]
    for group, part in zip(nature.groups, parts, strict=True):
        assert group.pairs is not None
        first, end = (offsets[group.pairs + i][:, None] for i in (0, 1))
        columns = jnp.arange(group.width + added, dtype=jnp.int32)[None]
        places = jnp.where(first + columns < end - added, first + columns, size)
        places = jnp.where((columns == group.width) & (first < end), end - 1, places)
        flat = [x.at[places].set(y, mode="drop") for x, y in zip(flat, part, strict=True)]
    pair = jnp.repeat(
        jnp.arange(count, dtype=jnp.int32), jnp.diff(offsets), total_repeat_length=size
    )
    return storage.replace(
        **Row(*flat)._asdict(), offsets=offsets, pair=pair, longest=storage.longest + added
    )
