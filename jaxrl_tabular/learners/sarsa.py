"""SARSA."""

from typing import ClassVar

from jax import Array

from jaxrl_tabular.learners.one_step import TableControl, td_update
from jaxrl_tabular.learners.protocol import Target
from jaxrl_tabular.sampler import Transition


class Sarsa(TableControl):
    """On-policy TD control (Rummery and Niranjan, 1994), where a' is the action taken next.

    Q(s, a) += step_size * (r + discount * Q(s', a') - Q(s, a))
    """

    needs_next_action: ClassVar[bool] = True

    def update(self, memory: Array, transition: Transition, key: Array) -> Array:
        pair = transition.state, transition.action
        following = memory[transition.next_state, transition.next_action]
        return memory.at[pair].set(td_update(memory[pair], following, transition, self.step_size))

    def target(self) -> Target:
        return self.exploration.on_policy_target()
