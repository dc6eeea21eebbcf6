"""The number that each headline must hold, worked out here from the whole table of its question's command."""

import re
import shlex
from collections import Counter
from statistics import mean

from tests.dashboard.gestures import ask


def numbers(sentence):
    """Each number in it, with half the unit of its last digit."""
    found = re.findall(r"(?<![\w.])(\d[\d,]*\d|\d)(?:\.(\d+))?(e[-+]\d+)?", sentence)
    return [
        (float(f"{whole.replace(',', '')}.{part}{power}"), float(f"0.5{power}") * 10 ** -len(part))
        for whole, part, power in found
    ]


def says(sentence, value):
    return any(abs(number - abs(value)) <= half * 1.01 for number, half in numbers(sentence))


def expected(command):
    """A list where rows may tie, and None for a question whose headline is a verdict in words."""
    name, *words = shlex.split(command)[1:]

    def option(flag):
        return words[words.index(flag) + 1] if flag in words else None

    def rows(*more):  # Of an option that is given twice, the last holds.
        return ask(name, *words, *more)

    def most(column, *more):
        return max(row[column] or 0 for row in rows(*more))

    def largest_sum(found, key, value):
        sums = Counter()
        for row in found:
            sums[row[key]] += value(row)
        return max(sums.values(), default=None)

    def length(row):
        return row["end_ms"] - row["start_ms"]

    match name, option("--by"):
        case "kernels", _:
            return most("total_time_ms", "--top=0")
        case "kernel", "caller":
            heaviest = max(row["total_time_ms"] for row in ask("kernels", words[0]))  # The page opens on it.
            return 100 * most("total_time_ms") / heaviest
        case "kernel", "duration":
            return sum(row["instances"] for row in rows())
        case "ranges", _:
            ranges = [row for row in rows("--top=0") if row["range_name"] != "(unattributed)"]
            return max(row["gpu_time_ms"] or 0 for row in ranges) or max(row["cpu_time_ms"] for row in ranges)
        case "roofline", _:
            longest_ms = most("time_ms", "--top=0")
            return [row["tflop_s"] for row in rows("--top=0") if row["time_ms"] == longest_ms]
        case "breakdown", "collective":
            return most("exposed_comm_ms")
        case "breakdown", None:
            found = rows()
            return 100 * sum(row["compute_ms"] for row in found) / sum(row["span_ms"] for row in found)
        case "stages", _:
            return most("per_step_ms", "--by=stage")
        case "stragglers", None:
            return most("per_step_ms", "--top=0")
        case "stragglers", "collective":
            return most("cost_ms", "--top=0")
        case "stragglers", "machine":
            return most("cpu_wait_pct")
        case "critical-path", _:
            return most("max_saving_ms", "--top=0")
        case "timeline", _ if option("--to-ms"):
            pieces = [row for row in rows("--most-ranks=0", "--limit=100000000") if row["lane"] != "critical path"]
            return max(map(length, pieces), default=None)
        case "timeline", _:
            steps = [f"--step={option('--step')}"] if option("--step") else []
            return ask("whatif", words[0], *steps)[0]["measured_ms"] if steps else None
        case "schedule", _:
            return largest_sum([row for row in rows() if row["phase"] in ("bubble", "wait")], "rank", length)
        case "replay", "part":
            return most("per_step_ms")
        case "replay", "rank":
            return most("cost_ms")
        case "replay", "piece":
            ranks = [row["rank"] for row in ask("replay", words[0], "--by=rank")]
            chunks = (",".join(map(str, ranks[at : at + 16])) for at in range(0, len(ranks), 16))
            return max(
                row["end_ms"] for chunk in chunks for row in rows(f"--rank={chunk}") if row["timeline"] == "replayed"
            )
        case "diagnose", None:
            replayed = [row for row in rows() if row["cause"] not in ("loss_spike", "slow_steps")]
            return ask("whatif", words[0])[0]["measured_ms"] - sum(row["cost_ms"] or 0 for row in replayed)
        case "diagnose", "time":
            return next(row["share_pct"] for row in rows() if row["part"] == "training")
        case "whatif", _:
            return most("predicted_ms")
        case "experts", "expert":
            return most("load_ratio")
        case "experts" | "health", _:
            return most("max_vio") + 1
        case "specialization", "layer":
            return most("information_bits")
        case "specialization" | "coactivation" | "paths" | "typical-tokens", _:
            return rows()[0]["lift"]
        case "traffic", _:
            sent = [row for row in rows() if row["from_rank"] != row["to_rank"]]
            return max(row["tokens_mb"] or row["tokens"] for row in sent)
        case "routing-cost", None:
            return most("cost_ms") or None
        case "routing-cost", "batch":
            return most("us_per_assignment", "--by=layer") or None
        case "batches", _:  # Every layer has the same tokens, so the layers weigh alike.
            return mean(row["rank_imbalance"] or row["batch_max_vio"] + 1 for row in rows())
        case "memory", "holder":
            return 1e3 * gb if (gb := most("size_gb")) < 1 else gb
        case "memory", _:
            return 1e3 * gb if (gb := most("peak_gb")) < 1 else gb
        case "metrics", None:
            losses = [row["loss"] for row in rows("--buckets=0") if row["loss"] is not None]
            return losses[-1] if losses else None
        case "metrics", "time":
            found = rows()
            return (
                100
                * sum(row["hours"] for row in found if row["part"] == "training")
                / sum(row["hours"] for row in found)
            )
        case "waiting", _:
            return sum(row["waiting_count"] for row in rows())
        case "churn", _:
            return max(row["tokens"] for row in rows("--by=layer"))
        case "collapse", _:
            return None
    raise AssertionError(f"No number is known for the headline of `{command}`.")
