"""Works out what 64 nodes would need from what two took, and prints both with the arithmetic."""

from dataclasses import dataclass

import numpy as np

from harness import duration
from tensord.ray._sampling import BATCHES_AT_ONCE, rows_to_ask

NODES, OTHERS = 64, 63
DATASET_BYTES = 10e12
EXCHANGE_ROOM, EXCHANGE_BYTES_A_ROW = 2 * (64 << 20), 40
REPLAY_ROWS = 1e9
BATCH = 256
ROWS_ASKED = rows_to_ask(BATCHES_AT_ONCE * BATCH, 1 / NODES)  # of each shard


@dataclass
class Costs:
    """In bytes, seconds, and bytes a second."""

    exchange_control: float
    exchange_images: float
    exchange_share: float
    image_bytes: float
    broadcast: float
    handle: float
    keeper_bytes: float
    row_bytes: float
    draw_bytes: float
    draw_learner_cpu: float
    draw_shard_cpu: float
    update_bytes: float
    update_learner_cpu: float
    update_shard_cpu: float


def size(count: float) -> str:
    power = int(np.log10(count) // 3)
    return f"{count / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def measured(c: Costs) -> list[tuple[str, ...]]:
    def call(traffic: float, learner: float, shard: float) -> str:
        return f"{size(traffic)}; CPU {duration(learner)} here and {duration(shard)} there"

    return [
        ("Exchange of a shard of control rows", f"{size(c.exchange_control)}/s"),
        ("Exchange of a shard of images", f"{size(c.exchange_images)}/s"),
        ("What a node receives meanwhile", f"{c.exchange_share:.3f} of its shard"),
        ("Broadcast", f"{size(c.broadcast)}/s"),
        ("A handle passed to the other node", f"{size(c.handle)}/s"),
        ("A keeper's private memory", size(c.keeper_bytes)),
        ("A prioritized control row, with its bookkeeping", size(c.row_bytes)),
        (
            f"A draw of {ROWS_ASKED} such rows from the other node",
            call(c.draw_bytes, c.draw_learner_cpu, c.draw_shard_cpu),
        ),
        (
            "An update of four priorities there",
            call(c.update_bytes, c.update_learner_cpu, c.update_shard_cpu),
        ),
    ]


def for_a_dataset(c: Costs) -> list[tuple[str, ...]]:
    shard = DATASET_BYTES / NODES
    rows = shard / c.image_bytes
    growth = OTHERS / NODES * 2  # two nodes keep half of their rows
    sent = shard * growth * c.exchange_share
    seconds = shard * growth / c.exchange_images
    return [
        (
            f"{size(DATASET_BYTES)} of images: a node's memory",
            f"{size(DATASET_BYTES)} / {NODES} + {size(EXCHANGE_ROOM)} + "
            f"{rows:,.0f} rows * {EXCHANGE_BYTES_A_ROW} B",
            size(shard + EXCHANGE_ROOM + rows * EXCHANGE_BYTES_A_ROW),
        ),
        (
            "An exchange: a node's traffic, each way",
            f"{size(shard)} * {c.exchange_share:.3f} * ({OTHERS}/{NODES}) / (1/2)",
            size(sent),
        ),
        (
            "Its time, if all of that grows with the traffic",
            f"{size(shard)} / {size(c.exchange_images)}/s * ({OTHERS}/{NODES}) / (1/2)",
            f"{seconds:.0f} s",
        ),
        (
            "The link that keeps up with it",
            f"{size(sent)} / {seconds:.0f} s",
            f"{sent * 8 / seconds / 1e9:.1f} Gbit/s",
        ),
    ]


def for_replay(c: Costs) -> list[tuple[str, ...]]:
    def step(draw: float, update: float, unit=duration) -> tuple[float, str]:
        words = f"{unit(draw)} / {BATCHES_AT_ONCE} + {unit(update)}"
        return draw / BATCHES_AT_ONCE + update, words

    traffic, traffic_words = step(c.draw_bytes, c.update_bytes, size)
    learner, learner_words = step(c.draw_learner_cpu, c.update_learner_cpu)
    shard, shard_words = step(c.draw_shard_cpu, c.update_shard_cpu)
    return [
        (
            f"{REPLAY_ROWS:,.0f} prioritized control rows: a node's memory",
            f"{REPLAY_ROWS / NODES:,.0f} rows * {size(c.row_bytes)} + {size(c.keeper_bytes)}",
            size(REPLAY_ROWS / NODES * c.row_bytes + c.keeper_bytes),
        ),
        (
            f"A step of `batches({BATCH})` and an update: the learner's traffic",
            f"{OTHERS} * ({traffic_words})",
            size(OTHERS * traffic),
        ),
        ("The learner's CPU for it", f"{OTHERS} * ({learner_words})", duration(OTHERS * learner)),
        ("Each other node's CPU for it", shard_words, duration(shard)),
        (
            "Steps a second, for one learner",
            f"1 / {duration(OTHERS * learner)}",
            f"{1 / OTHERS / learner:.0f}",
        ),
        (
            "The link that keeps up with that learner",
            f"{size(OTHERS * traffic)} / {duration(OTHERS * learner)}",
            f"{traffic * 8 / learner / 1e6:.0f} Mbit/s",
        ),
        ("Steps a second, for all learners together", f"1 / {duration(shard)}", f"{1 / shard:.0f}"),
    ]


def print_table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    print(lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n")


def report(costs: Costs) -> None:
    print_table(("On two nodes", "Measured"), measured(costs))
    estimate = for_a_dataset(costs) + for_replay(costs)
    print_table((f"On {NODES} nodes", "Arithmetic", "Estimate"), estimate)
