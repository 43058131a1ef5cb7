"""Plays single, vector and multi-agent envs alike."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

Policy = Callable[[Any], Any]


class Player:
    def __init__(self, env: Any, policy: Policy | None) -> None:
        self.env = env
        self.steps = self.resets = self.episodes = 0
        self.width: int = 1
        """The steps that one call of `step` takes."""
        self._policy = policy or self._random_policy()
        self._observation: Any = None

    def reset(self) -> None:
        seed = {} if self.resets else {"seed": 0}
        self._observation, _ = self.env.reset(**seed)
        self.resets += self.width

    def step(self) -> None:
        self._observation, _, terminated, truncated, _ = self.env.step(
            self._policy(self._observation)
        )
        self.steps += self.width
        self._go_on(terminated, truncated)

    def _random_policy(self) -> Policy:
        space = _seeded(self.env.action_space)
        return lambda observation: space.sample()

    def _go_on(self, terminated: Any, truncated: Any) -> None:
        if terminated or truncated:
            self.episodes += 1
            self.reset()


class _VectorPlayer(Player):
    def __init__(self, env: Any, policy: Policy | None) -> None:
        super().__init__(env, policy)
        self.width = env.num_envs
        mode = env.metadata.get("autoreset_mode")
        self._resets_itself = getattr(mode, "value", mode) != "Disabled"

    def _go_on(self, terminated: Any, truncated: Any) -> None:
        ended = terminated | truncated
        if count := int(ended.sum()):
            self.episodes += count
            self.resets += count
            if not self._resets_itself:
                self._observation, _ = self.env.reset(options={"reset_mask": ended})


class _MultiAgentPlayer(Player):
    def _random_policy(self) -> Policy:
        env = self.env.unwrapped
        # By the env's own space, since an env may make up new agent ids without end.
        copies: dict[int, tuple[Any, Any]] = {}

        def sample(agent: Any) -> Any:
            space = env.get_action_space(agent)
            if id(space) not in copies:
                if len(copies) >= 1024:
                    return space.sample()
                copies[id(space)] = space, _seeded(space, len(copies))
            return copies[id(space)][1].sample()

        return lambda observations: {agent: sample(agent) for agent in observations}

    def _go_on(self, terminated: Mapping[Any, bool], truncated: Mapping[Any, bool]) -> None:
        # An agent's last observation asks for no action.
        self._observation = {
            agent: observation
            for agent, observation in self._observation.items()
            if not (terminated.get(agent) or truncated.get(agent))
        }
        super()._go_on(terminated.get("__all__"), truncated.get("__all__"))


def player_for(env: Any, policy: Policy | None) -> Player:
    if isinstance(env, gymnasium.vector.VectorEnv):
        return _VectorPlayer(env, policy)
    rllib = sys.modules.get("ray.rllib.env.multi_agent_env")
    if rllib and isinstance(env.unwrapped, rllib.MultiAgentEnv):
        return _MultiAgentPlayer(env, policy)
    return Player(env, policy)


def _seeded(space: Any, seed: int = 0) -> Any:
    """A copy, which leaves the user's own stream of random actions where it was."""
    space = copy.deepcopy(space)
    space.seed(seed)
    return space
