"""A stand-in for a CUDA device, which runs moescope's real CUDA branches on a CPU. The product knows nothing of it.

    device.py       makes CPU tensors look like CUDA tensors, and replaces torch.cuda
    streams.py      streams and events, and the check that every use and free of a tensor is ordered
    launches.py     sees each ATen operator, Triton kernel, collective and host read
    values.py       the form that computes: Triton's interpreter, and gloo in NCCL's place
    counts.py       the form that computes nothing: it counts, on fake tensors of any size
    trace.py        adds the launches to a capture, as CUPTI would

Installing one changes the process for good, so give it a process of its own:

    tests.trainer.jobs.train(path, settings, plant=tests.standin.values.install)

It shows that the code runs and that its streams are ordered. It says nothing of a GPU's speed or rounding.
"""
