"""Q-learning with an actor on each node and one learner, through a sharded replay buffer.

    ray start --head --port 6379                  # on the first node
    ray start --address FIRST_NODE:6379           # on the second
    python examples/cluster_ray.py                # on either

If the other node dies meanwhile, the learner says so and goes on with the rows that it has.
"""

import argparse

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tensord
import tensord.ray

SIDE = 8  # of a grid, which is to be crossed from corner to corner
GOAL = SIDE * SIDE - 1
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
GAMMA, EXPLORATION = 0.9, 0.5


def move(cell: int, action: int) -> int:
    row, column = np.clip(divmod(cell, SIDE) + MOVES[action], 0, SIDE - 1)
    return int(row * SIDE + column)


@ray.remote
class Actor:
    def __init__(self, buffer: tensord.ray.ShardedReplayBuffer, seed: int) -> None:
        self.buffer, self.random = buffer, np.random.default_rng(seed)

    def act(self, policy: tensord.TensorDict, steps: int) -> None:
        """`policy` is mapped from this node's store, and the rows go into this node's shard."""
        values = policy["values"]
        for _ in range(steps):
            cell = self.random.integers(GOAL)
            explores = self.random.random() < EXPLORATION
            action = self.random.integers(len(MOVES)) if explores else values[cell].argmax()
            after = move(cell, action)
            step = {"cell": cell, "action": action, "next_cell": after, "done": after == GOAL}
            self.buffer.add(step)


def learn(buffer: tensord.ray.ShardedReplayBuffer, values: np.ndarray, updates: int) -> None:
    for _ in range(updates):
        batch = buffer.sample(256)
        taken = batch["cell"], batch["action"]
        targets = np.where(batch["done"], 1, GAMMA * values[batch["next_cell"]].max(1))
        errors = targets - values[taken]
        values[taken] += batch.weights * errors
        buffer.update_priorities(batch.ids, abs(errors))


def greedy_steps(values: np.ndarray) -> int:
    cell, steps = 0, 0
    while cell != GOAL and steps < GOAL:
        cell, steps = move(cell, values[cell].argmax()), steps + 1
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()

    ray.init("auto")
    tensord.ray.init()
    buffer = tensord.ray.replay_buffer(
        "steps", 100_000, sampler="prioritized", eps=0.1, min_size=1000
    )
    actors = [
        Actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
            buffer, seed
        )
        for seed, node in enumerate(buffer.nodes)
    ]
    values = np.zeros((SIDE * SIDE, len(MOVES)))
    for _ in range(arguments.rounds):
        policy = tensord.ray.store().tensordict({"values": values})
        acting = [actor.act.remote(policy, 1000) for actor in actors]
        learn(buffer, values, updates=25)
        ray.wait(acting, num_returns=len(acting))  # which a dead node's actor does not fail

    for node, shard in buffer.stats()["shards"].items():
        print(f"The shard on node {node[:8]} has {shard['length']} rows.")
    print(f"The greedy path takes {greedy_steps(values)} steps; the shortest, {2 * SIDE - 2}.")


if __name__ == "__main__":
    main()
