"""The one-step temporal-difference learners."""

from typing import ClassVar

from jaxrl_tabular.learners.parts.tabular import OffPolicy, OnPolicy, Prediction


class TD(Prediction):
    """TD(0) (Sutton, 1988) for `policy`, which is [S] actions or [S, A] probabilities.

    V(s) += step_size * (r + discount * V(s') - V(s))
    """


class QLearning(OffPolicy):
    """Off-policy TD control (Watkins, 1989).

    Q(s, a) += step_size * (r + discount * max_b Q(s', b) - Q(s, a))
    """

    ignores_final_state = True


class Sarsa(OnPolicy):
    """On-policy TD control (Rummery and Niranjan, 1994), where a' is the action taken next.

    Q(s, a) += step_size * (r + discount * Q(s', a') - Q(s, a))
    """


class ExpectedSarsa(OnPolicy):
    """SARSA with the mean over the next action (van Seijen et al., 2009).

    Q(s, a) += step_size * (r + discount * sum_b policy(b | s') Q(s', b) - Q(s, a))
    """

    needs_next_action: ClassVar[bool] = False
    ignores_final_state = True
