"""In place of `megatron.training.training`, which megatron-core's wheel lacks: its functions' names and results."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

_args = SimpleNamespace(iteration=0, seq_length=16)


def get_args():
    return _args


def num_floating_point_operations(args, batch_size):
    return 1000 * args.seq_length * batch_size


def train_step(job):
    seen = job.step(_args.curr_iteration)
    losses = {"lm loss": torch.tensor(seen["losses"]).mean()} if seen["losses"] else {}  # Only the last stage has any.
    return losses, 0, False, False, 0, seen["grad_norm"], seen


def evaluate(loss):
    return {"lm loss": torch.tensor([loss])} if dist.get_rank() == dist.get_world_size() - 1 else {}, None, False


def evaluate_and_print_results(prefix, loss):
    evaluate(loss)


def save_checkpoint():
    dist.barrier()


def train(job, first, steps):
    results = []
    for _args.curr_iteration in range(first, first + steps):
        results.append(train_step(job)[-1])
        save_checkpoint()
    evaluate_and_print_results("iteration 2 on validation set", 2.5)
    evaluate_and_print_results("iteration 2 on test set", 3.5)
    return results
