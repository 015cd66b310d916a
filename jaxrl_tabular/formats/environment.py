"""A model as a Gymnasium environment. Importing this module imports Gymnasium."""

import functools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from jaxrl_tabular.model.feasibility import dead_ends
from jaxrl_tabular.model.mdp import MDP


class TabularEnv(gymnasium.Env[int, int]):
    """Plays an MDP with NumPy. `to_gymnasium` describes it."""

    def __init__(self, mdp: MDP, illegal_reward: float | None = None) -> None:
        self.observation_space: Any = gymnasium.spaces.Discrete(mdp.num_states)
        self.action_space: Any = gymnasium.spaces.Discrete(mdp.num_actions)
        self._legal = np.asarray(mdp.available)
        self._is_dead_end = dead_ends(np.asarray(mdp.legal), self._legal)
        self._entries = entries = mdp.storage.listed().entries(self._legal)
        pairs = entries.state * mdp.num_actions + entries.action
        self._offsets = np.searchsorted(pairs, np.arange(self._legal.size + 1))
        self._limit = None if mdp.time_limit is None else int(mdp.time_limit)
        std = 0 if mdp.reward_std is None else np.asarray(mdp.reward_std, float)
        self._reward_std = self._legal * std
        self._state: int | None = None
        self._time = 0
        if illegal_reward is None:
            illegal_reward = entries.reward.min(initial=0) - 1
        self._illegal_reward = float(illegal_reward)
        start = np.asarray(mdp.start, float)
        self.initial_state_distrib = start / start.sum()
        self.spec = EnvSpec(
            "TabularMDP-v0",
            entry_point=f"{__name__}:TabularEnv",
            max_episode_steps=self._limit,
            kwargs={"mdp": mdp, "illegal_reward": illegal_reward},
        )

    @functools.cached_property
    def P(self) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
        """The table that Gymnasium's own tabular environments publish."""
        states, actions = map(range, self._legal.shape)
        return {
            state: {action: self._listed(state, action) for action in actions} for state in states
        }

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        start = self.initial_state_distrib
        self._state, self._time = int(self.np_random.choice(len(start), p=start)), 0
        return self._state, self._info()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        if not 0 <= action < self.action_space.n:
            raise ValueError(f"the actions are 0 to {self.action_space.n - 1}, not {action}")
        outcomes = self._listed(self._state, int(action)) or [
            (1.0, self._state, self._illegal_reward, False)
        ]
        drawn = self.np_random.choice(len(outcomes), p=[outcome[0] for outcome in outcomes])
        std = self._reward_std[self._state, action]
        _, self._state, reward, terminated = outcomes[drawn]
        reward += self.np_random.normal(0, std) if std else 0
        self._time += 1
        return (
            self._state,
            reward,
            terminated,
            self._limit is not None and self._time >= self._limit,
            self._info(),
        )

    def _listed(self, state: int, action: int) -> list[tuple[float, int, float, bool]]:
        if self._is_dead_end[state]:
            return [(1.0, state, -np.inf, True)]
        pair, entries = state * self._legal.shape[1] + action, self._entries
        own = slice(*self._offsets[pair : pair + 2])
        chances = entries.probability[own].astype(float)
        rest = (x[own].tolist() for x in (entries.next_state, entries.reward, entries.terminated))
        return list(zip((chances / chances.sum()).tolist(), *rest, strict=True))

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self._legal[self._state].astype(np.int8)}
