"""Q-learning."""

from jax import Array

from jaxrl_tabular.learners.one_step import TableControl, td_update
from jaxrl_tabular.sampler import Transition


class QLearning(TableControl):
    """Off-policy TD control (Watkins, 1989).

    Q(s, a) += step_size * (r + discount * max_b Q(s', b) - Q(s, a))
    """

    def update(self, memory: Array, transition: Transition, key: Array) -> Array:
        pair = transition.state, transition.action
        best = memory[transition.next_state].max()
        return memory.at[pair].set(td_update(memory[pair], best, transition, self.step_size))
