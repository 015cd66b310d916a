"""A model from a Gymnasium environment that publishes its transition table, and back."""

import copy
from collections.abc import Mapping
from typing import Any

from jaxrl_tabular.formats.outcomes import from_outcomes
from jaxrl_tabular.model.mdp import MDP, require_one_mdp

_TRIAL_STEPS = 2000


def from_gymnasium(env: Any, *, discount: Any, **options: Any) -> MDP:
    """Read an environment's table `P`, its start distribution and its time limit.

    Args:
        env: An environment, or an id for `gymnasium.make`.
        discount: From 0 to 1. Over a finite horizon it may be larger.
        **options: With an id, keywords for `gymnasium.make`, such as `is_slippery=False`.

    Raises:
        ValueError: If the environment has no table, or may do something that is not in it.
    """
    import gymnasium

    if isinstance(env, str):
        try:
            made = gymnasium.make(env, **options)
        except TypeError as error:
            error.add_note(
                "These keywords go to gymnasium.make. To change the time limit or the start, "
                "use mdp.replace(time_limit=..., start=...) afterward."
            )
            raise
        with made:
            return from_gymnasium(made, discount=discount)
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"expected one Gymnasium environment or an id, not {type(env).__name__}")
    if options:
        raise TypeError(f"{', '.join(options)} can be given with an id, not with an environment")

    core: Any = env.unwrapped
    name = core.spec.id if core.spec else type(core).__name__
    for attribute, meaning in ("P", "transition table"), ("initial_state_distrib", "start"):
        if not hasattr(core, attribute):
            raise ValueError(
                f"{name} does not publish its {meaning} as `{attribute}`; "
                "write the model out for from_outcomes"
            )
    if getattr(core, "fickle_passenger", False):
        raise ValueError(
            f"{name} with fickle_passenger=True changes the destination outside its table P"
        )
    time_limit = _time_limit(env)
    mdp = from_outcomes(
        core.P, discount=discount, start=core.initial_state_distrib, time_limit=time_limit
    )
    if not type(core).__module__.startswith("gymnasium.envs.toy_text."):
        _require_play_follows_table(core, name)
    return mdp


def to_gymnasium(mdp: MDP, *, illegal_reward: float | None = None) -> Any:
    """A Gymnasium environment that plays the model, with its time limit.

    Its `info["action_mask"]` marks the legal actions. Gymnasium has no illegal ones, so such an
    action stays where it is and pays `illegal_reward`: by default, less than any other.
    """
    from jaxrl_tabular.formats.environment import TabularEnv

    require_one_mdp(mdp)
    return TabularEnv(mdp, illegal_reward)


def _require_play_follows_table(core: Any, name: str) -> None:
    """Play a copy of an unknown environment at random, and look each step up in its table."""
    table, start = core.P, core.initial_state_distrib
    env = copy.deepcopy(core, {id(table): table})
    env.render_mode = None
    env.action_space.seed(0)
    ended = True
    for step in range(_TRIAL_STEPS):
        if ended:
            state, _ = env.reset(seed=step)
            if not start[state] > 0:
                raise ValueError(f"{name} started in state {state}, outside initial_state_distrib")
        action = int(env.action_space.sample())
        actions = table[state]
        outcomes = actions.get(action, []) if isinstance(actions, Mapping) else actions[action]
        if not len(outcomes):
            continue
        reached, reward, terminated, truncated, _ = env.step(action)
        if not any(p > 0 and rest == [reached, reward, terminated] for p, *rest in outcomes):
            raise ValueError(
                f"{name} does not follow its table P: state {state}, action {action} gave "
                f"state {reached}, reward {reward} and terminated={terminated}"
            )
        state, ended = reached, terminated or truncated


def _time_limit(env: Any) -> int | None:
    """The tightest limit among the wrappers, all of which must leave the dynamics alone."""
    from gymnasium import Wrapper, wrappers

    harmless = (
        wrappers.HumanRendering,
        wrappers.OrderEnforcing,
        wrappers.PassiveEnvChecker,
        wrappers.RecordEpisodeStatistics,
        wrappers.RecordVideo,
        wrappers.RenderCollection,
    )
    limits = []
    while isinstance(env, Wrapper):
        if type(env) is wrappers.TimeLimit:
            limits.append(env._max_episode_steps)
        elif type(env) not in harmless:
            raise ValueError(
                f"the wrapper {type(env).__name__} may change what the table P says; "
                "import env.unwrapped and make the same change to the MDP with mdp.replace"
            )
        env = env.env
    if env.spec and env.spec.max_episode_steps:  # It keeps the limit itself.
        limits.append(env.spec.max_episode_steps)
    return min(limits, default=None)
