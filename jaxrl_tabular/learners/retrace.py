"""Q of one policy from the actions of another, with traces that are cut so as not to blow up."""

import jax.numpy as jnp
from jax import Array

from jaxrl_tabular.core.numerics import lookup
from jaxrl_tabular.learners.parts.returns import Return
from jaxrl_tabular.learners.parts.tabular import Memory, OfGivenPolicy
from jaxrl_tabular.learners.traces import WithTraces
from jaxrl_tabular.model.policies import action_probabilities
from jaxrl_tabular.model.sampler import Transition
from jaxrl_tabular.model.targets import PolicyQ, Target


class _CutTraces(WithTraces, OfGivenPolicy):
    def chances(self, state: Array, actions: int) -> Array:
        return action_probabilities(lookup(self.policy, state), actions)

    def next_value(self, memory: Memory, transition: Transition) -> Return:
        q = self.estimate(memory, transition.next_state)
        return Return.expected(self.chances(transition.next_state, len(q)), q)

    def importance(self, memory: Memory, transition: Transition) -> None:
        return None

    def target(self) -> Target:
        return PolicyQ(policy=self.policy, behaviour=self.behaviour)


class TreeBackup(_CutTraces):
    """Tree backup (Precup, Sutton and Singh, 2000), where c is policy(a | s).

    trace *= discount * lambda * c;  trace(s, a) += step_size
    Q += trace * (r + discount * sum_b policy(b | s') Q(s', b) - Q(s, a))
    """

    def carried(self, memory: Memory, transition: Transition, decay: Array) -> Array:
        return decay * self.chances(transition.state, len(transition.next_legal))[transition.action]


class Retrace(_CutTraces):
    """Retrace (Munos et al., 2016): `TreeBackup` with c = min(1, the importance ratio)."""

    def carried(self, memory: Memory, transition: Transition, decay: Array) -> Array:
        ratio = memory.ratio(transition)
        return decay if ratio is None else decay * jnp.minimum(ratio, 1)
