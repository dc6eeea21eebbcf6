"""The private PyTorch APIs that moescope uses stand in one file, and the installed PyTorch still has them."""

import ast
import inspect
import pkgutil
import re

from tests.support import ROOT

GATHERED = ROOT / "instrumentation" / "torch_private.py"
FSDP = "torch.distributed.fsdp._fully_shard"

PRIVATE_APIS = [
    "torch.Tensor._version",
    "torch._C.DispatchKey.AutogradFunctionality",
    "torch._C._SetExcludeDispatchKeyGuard",
    "torch._C._current_graph_task_id",
    "torch._C._distributed_c10d._dump_fr_trace_json",
    "torch._C._has_storage",
    "torch._C._len_torch_dispatch_stack",
    "torch._dynamo.mark_dynamic",
    "torch.autograd.graph._engine_run_backward",
    "torch.autograd.profiler._is_profiler_enabled",
    "torch.autograd.Variable._execution_engine.queue_callback",
    "torch.profiler._ExperimentalConfig",
    "torch.cuda.memory._record_memory_history",
    "torch.cuda.memory._snapshot",
    "torch.distributed.ProcessGroup._get_sequence_number_for_group",
    "torch.distributed.distributed_c10d._get_default_store",
    "torch.distributed.distributed_c10d._resolve_process_group",
    "torch.distributed.distributed_c10d._world.pg_names",
    "torch.distributed.fsdp.FSDPModule._get_fsdp_state",
    f"{FSDP}._fsdp_param_group.FSDPParamGroup.post_backward",
    f"{FSDP}._fsdp_state.FSDPState._fsdp_param_group",
    f"{FSDP}._fsdp_state.FSDPState._lazy_init",
    f"{FSDP}._fsdp_state.FSDPState._root_post_backward_final_callback",
    "torch.distributed.pipelining.schedules._PipelineSchedule._compute_loss",
    "torch.distributed.pipelining.schedules._wait_batch_p2p",
    "torch.distributed.pipelining.stage._PipelineStageBase",
    "torch.distributed.tensor.DTensor._local_tensor",
    "torch.nn.utils.clip_grad._clip_grads_with_norm_",
    "torch.nn.utils.clip_grad._get_total_norm",
    "torch:ops.aten.add.Tensor._op_dk",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._python_dispatch._get_current_dispatch_mode",
    "torch.utils._python_dispatch._pop_mode",
    "torch.utils._python_dispatch._push_mode",
    "torch.utils.data.dataloader._BaseDataLoaderIter",
]
NCCL_ONLY = ["torch._C._distributed_c10d._dump_nccl_trace_json"]


def exists(api):
    try:
        pkgutil.resolve_name(api)
    except (AttributeError, ImportError):
        owner, _, attribute = api.rpartition(".")
        return exists(owner) and sets_on_instances(pkgutil.resolve_name(owner), attribute)
    return True


def sets_on_instances(owner, attribute):
    return inspect.isfunction(owner.__init__) and attribute in owner.__init__.__code__.co_names


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(code):
    """The private attributes that this code reads from other objects, and what it imports of torch's."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = [node.args[1].value] if isinstance(node.args[1], ast.Constant) else []
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [(prefix + alias.name).split(".") for alias in node.names]
            names = [name for path in paths if path[0] == "torch" for name in path]
        else:
            names = []
        yield from filter(is_private, names)


def pytorchs_private_names(code):
    """Those reached through an import of torch, and those known to be private on its tensors, meshes and modules."""
    imports = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Import | ast.ImportFrom)]
    from_torch = [node for node in imports if re.match(r"(import|from) torch\b", ast.unparse(node))]
    roots = {(alias.asname or alias.name).split(".")[0] for node in from_torch for alias in node.names}
    chains = [ast.unparse(node) for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Attribute)]
    through_torch = [*map(ast.unparse, from_torch), *(chain for chain in chains if chain.split(".")[0] in roots)]
    known = {name for api in PRIVATE_APIS for name in api.split(".")} | {"_flatten", "_local_tensor"}
    return set(private_names("\n".join(through_torch))) | (set(private_names(code)) & known)


def test_the_installed_pytorch_has_every_private_api():
    assert [api for api in PRIVATE_APIS if not exists(api)] == []
    assert not exists("torch.distributed.fsdp.FSDPModule._vanished")
    assert not exists("torch:ops.aten._vanished")


def test_every_private_api_in_use_is_listed():
    listed = {name for api in PRIVATE_APIS + NCCL_ONLY for name in api.split(".")}
    assert set(private_names(GATHERED.read_text())) - listed == set()


def test_a_private_use_is_seen_however_it_is_written():
    code = "import torch._a\nfrom torch.nn import _b\nx.y._c()\ngetattr(x, '_d', None)\nself._mine\nx.__class__"
    assert sorted(private_names(code)) == ["_a", "_b", "_c", "_d"]


def test_no_private_api_of_pytorch_is_used_anywhere_else():
    files = [file for package in ("instrumentation", "trainer", "cli") for file in (ROOT / package).rglob("*.py")]
    uses = {str(file.relative_to(ROOT)): pytorchs_private_names(file.read_text()) for file in files if file != GATHERED}
    assert {file: names for file, names in uses.items() if names} == {}


def test_private_names_of_other_libraries_are_not_pytorchs():
    code = "import torch.distributed as d\nd.a._b()\nsys._current_frames()\nrow._replace()\ntensor._version"
    assert pytorchs_private_names(code) == {"_b", "_version"}
