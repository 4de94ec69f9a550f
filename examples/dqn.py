"""Two actor processes and a learner learn CartPole through a prioritized replay buffer.

Needs torch, gymnasium and matplotlib.
"""

import argparse
import copy
import multiprocessing

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import tensord

ACTORS = 2
ENVIRONMENTS = 4  # of each actor
UPDATES = 15_000
BATCH = 128
SAMPLES_PER_INSERT = 32  # so actors and learner keep in step, however busy the machine is
SMOOTHING = 20  # episodes


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(4, 128), nn.ReLU()),
        *(nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU()),
        nn.Linear(128, 2),
    )


@torch.no_grad()
def act(socket: str, seed: int) -> None:
    torch.set_num_threads(1)
    store = tensord.connect(socket, arrays="torch")
    writer = store["replay"].writer(num_envs=ENVIRONMENTS)
    envs = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS)
    random, model, version = np.random.default_rng(seed), network(), None
    obs, _ = envs.reset(seed=seed)
    done, score, epsilon = np.zeros(ENVIRONMENTS, bool), np.zeros(ENVIRONMENTS), 1.0
    while True:
        weights = store.get("weights", newer_than=version)
        if weights is not None:
            model.load_state_dict(weights.to_dict())
            version = weights.version
        epsilon *= 0.9993
        action = np.where(
            random.random(ENVIRONMENTS) < epsilon,
            random.integers(2, size=ENVIRONMENTS),
            model(torch.from_numpy(obs)).argmax(1).numpy(),
        )
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        score = np.where(done, 0, score + reward)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        step |= {"terminated": terminated, "truncated": truncated, "score": score}
        writer.add(step, mask=~done)  # the step after an episode's end only resets
        obs, done = next_obs, terminated | truncated


def learn(store: tensord.Store, model: nn.Module) -> None:
    buffer, target = store["replay"], copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, UPDATES)
    batches = buffer.batches(BATCH, timeout=60)  # an error, should both actors have died
    for update, batch in zip(range(UPDATES), batches, strict=False):
        with torch.no_grad():  # double Q-learning; "discount" is 0 where the pole has fallen
            best = model(batch["next_obs"]).argmax(1, keepdim=True)
            future = target(batch["next_obs"]).gather(1, best)[:, 0]
            wanted = batch["reward"] + batch["discount"] * future
        error = model(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - wanted
        optimizer.zero_grad()
        (batch.weights * error**2).mean().backward()
        optimizer.step()
        schedule.step()
        buffer.update_priorities(batch.ids, error.detach().abs())
        batches.beta = 0.4 + 0.6 * update / UPDATES
        if update % 20 == 0:
            store.put("weights", model.state_dict())
        if update % 200 == 0:
            target.load_state_dict(model.state_dict())


def report(rows: tensord.TensorDict, path: str) -> None:
    ends = rows["terminated"] | rows["truncated"]
    steps, scores = rows.ids[ends].numpy(), rows["score"][ends].numpy()
    means = np.convolve(scores, np.ones(SMOOTHING) / SMOOTHING, "valid")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(
        title="DQN on CartPole", xlabel="Steps of all actors", ylabel="Return"
    )
    axes.plot(steps, scores, ".", alpha=0.4, label="Episode")
    axes.plot(steps[SMOOTHING - 1 :], means, label=f"Mean of the last {SMOOTHING}")
    axes.legend(loc="lower right")
    figure.savefig(path)
    first, best, last = means[0], means.max(), means[-1]
    print(
        f"Mean return of {SMOOTHING} episodes: first {first:.0f}, best {best:.0f}, last {last:.0f}"
    )
    print(f"The learning curve is in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="dqn.png")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    model = network()
    like = {"obs": torch.zeros(4), "action": 0, "reward": 0.0, "next_obs": torch.zeros(4)}
    like |= {"terminated": False, "truncated": False, "score": 0.0}
    with tensord.launch(arrays="torch") as store:
        buffer = store.replay_buffer(
            "replay",
            capacity=100_000,
            like=like,
            sampler="prioritized",
            n_step=5,
            min_size=1_000,
            samples_per_insert=SAMPLES_PER_INSERT,
        )
        store.put("weights", model.state_dict())
        actors = []
        for number in range(ACTORS):
            seed = (arguments.seed * ACTORS + number) * ENVIRONMENTS
            spawn = multiprocessing.get_context("spawn")
            actors.append(spawn.Process(target=act, args=(store.socket, seed)))
            actors[-1].start()
        try:
            learn(store, model)
        finally:
            for actor in actors:
                actor.kill()  # safe at any moment: no row is ever half written
                actor.join()
        report(buffer.rows(), arguments.picture)  # it is large enough to have kept every step


if __name__ == "__main__":
    main()
