"""Small traces built by hand, written in either format. Times are microseconds after `origin_us`."""

import itertools
import json
import sqlite3
from pathlib import Path

SECRET = "hf_not_a_real_token"
GEMM = "sm90_xmma_gemm_bf16"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"
FORMATS = ("kineto", "nsight")


class Process:
    """One process on one device. `thread` 0 is its main thread. Correlation ids start at 1 in each, so they collide."""

    def __init__(self, pid=100, device=0, rank=None, world_size=None, origin_us=5_000_000):
        self.pid, self.device, self.rank, self.world_size, self.origin_us = pid, device, rank, world_size, origin_us
        self.activity, self.calls, self.ranges = [], [], []
        self._ids = itertools.count(1)

    def kernel(self, name, start, end, launch=None, thread=0, stream=7, **args):
        """`launch` is when its launch call returned, 1 µs after it began, or a (start, end); None has no record."""
        return self.graph([(name, start, end)], launch, thread, stream, "cudaLaunchKernel", **args)

    def graph(self, kernels, launch, thread=0, stream=7, call="cudaGraphLaunch", kind="kernel", **args):
        correlation = next(self._ids)
        self.activity += [(kind, name, start, end, stream, correlation, args) for name, start, end in kernels]
        if launch is not None:
            self.call(call, *(launch if isinstance(launch, tuple) else (launch - 1, launch)), thread, correlation)
        return self

    def copy(self, direction, start, end, launch=None, bytes=1000, stream=7):
        copied = [(f"Memcpy {direction}", start, end)]
        return self.graph(copied, launch, 0, stream, "cudaMemcpyAsync", "gpu_memcpy", bytes=bytes)

    def call(self, name, start, end, thread=0, correlation=None):
        self.calls.append((name, start, end, self.pid + thread, correlation or next(self._ids)))
        return self

    def range(self, name, start, end, thread=0):
        self.ranges.append(("user_annotation", name, start, end, self.pid + thread, {}))
        return self

    def operator(self, name, start, end, thread=0, **args):
        self.ranges.append(("cpu_op", name, start, end, self.pid + thread, args))
        return self

    def events(self):
        def event(cat, name, start, end, pid, tid, args):
            times = {"ts": self.origin_us + start, "dur": end - start}
            return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times, "args": args}

        found = [event(cat, name, start, end, self.pid, tid, args) for cat, name, start, end, tid, args in self.ranges]
        for name, start, end, tid, correlation in self.calls:
            found.append(event("cuda_runtime", name, start, end, self.pid, tid, {"correlation": correlation}))
        for kind, name, start, end, stream, correlation, args in self.activity:
            args = {"device": self.device, "stream": stream, "correlation": correlation, **args}
            found.append(event(kind, name, start, end, self.device, stream, args))
        return found

    def document(self, gpu="NVIDIA H100 80GB HBM3"):
        head = {"schemaVersion": 1, "deviceProperties": [{"id": self.device, "name": gpu}]}
        if self.rank is not None:
            head["distributedInfo"] = {"rank": self.rank, "world_size": self.world_size}
        return head | {"traceEvents": self.events(), "traceName": "by hand"}


def write(folder, format, *processes):
    """A source in a new folder: a file a process from the PyTorch profiler, or one Nsight export."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    if format == "nsight":
        return nsight(Path(folder, "profile.sqlite"), *processes)
    for index, process in enumerate(processes):
        Path(folder, f"trace{index}.json").write_text(json.dumps(process.document(), indent=1))
    return Path(folder)


def nsight(file, *processes, host="node0", epoch_ns=1_700_000_000_000_000_000):
    """As in a real export, a table with no rows is absent. A stated rank becomes a range around all."""
    strings, rows = {f"HF_TOKEN={SECRET}": 1}, {}
    on_device = "start, end, deviceId, streamId, correlationId, globalPid"

    def add(table, columns, *values):
        rows.setdefault((table, columns), []).append(values)

    def string(text):
        return strings.setdefault(text, len(strings) + 1)

    for process in processes:
        pid = (1 << 48) | (process.pid << 24)

        def ns(us, origin=process.origin_us):
            return None if us is None else round((origin + us) * 1000)

        for kind, name, start, end, stream, correlation, args in process.activity:
            place = ns(start), ns(end), process.device, stream, correlation, pid
            if kind == "kernel":
                add("CUPTI_ACTIVITY_KIND_KERNEL", f"{on_device}, demangledName, shortName", *place, string(name), 1)
            else:
                direction = {"HtoD": 1, "DtoH": 2, "DtoD": 8}[name.split()[1]]
                add("CUPTI_ACTIVITY_KIND_MEMCPY", f"{on_device}, bytes, copyKind", *place, args["bytes"], direction)
        for name, start, end, tid, correlation in process.calls:
            columns = "start, end, globalTid, correlationId, nameId"
            add(
                "CUPTI_ACTIVITY_KIND_RUNTIME",
                columns,
                ns(start),
                ns(end),
                pid | tid,
                correlation,
                string(name + "_v7000"),
            )
        ranges = list(process.ranges)
        if process.rank is not None:
            ranges.append(("user_annotation", f"rank={process.rank}", -1000, 10**7, process.pid, {}))
        for index, (cat, name, start, end, tid, args) in enumerate(ranges):
            name = f"{name}, seq = {args.get('Sequence number', index)}, op_id = {index}" if cat == "cpu_op" else name
            text = (None, string(name)) if index % 2 else (name, None)
            columns = "start, end, eventType, globalTid, text, textId, jsonText"
            add("NVTX_EVENTS", columns, ns(start), ns(end), 59, pid | tid, *text, args.get("payload"))
    add("TARGET_INFO_SESSION_START_TIME", "utcEpochNs", epoch_ns)
    add("TARGET_INFO_SYSTEM_ENV", "name, value", "Hostname", host)
    add("TARGET_INFO_GPU", "id, name", 0, "NVIDIA H100 80GB HBM3")
    add("META_DATA_CAPTURE", "name, value", "PROCESS_0:ENVIRONMENT_VARIABLE", f"HF_TOKEN={SECRET}")
    rows["StringIds", "value, id"] = list(strings.items())
    db = sqlite3.connect(file)
    for (table, columns), values in rows.items():
        db.execute(f"CREATE TABLE {table} ({columns})")
        db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values[0]))})", values)
    db.commit()
    db.close()
    return Path(file)


def microseconds(row, *columns):
    """These millisecond columns of a row, in the microseconds that the traces are written in."""
    return tuple(None if row[column] is None else round(row[column] * 1000, 3) for column in columns)
