"""What the project claims about its own structure. None of it needs a GPU."""

import ast
import importlib
import importlib.util
import inspect
from pathlib import Path

import pytest

from kimi_k3_vl import LLM, SamplingParams, routing
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.layers.aux_hidden import AuxLayers
from kimi_k3_vl.ops.core.op import Cell, Op, all_ops, interposed
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from kimi_k3_vl.tooling import drift, new_target, testdb
from kimi_k3_vl.tooling.checkout import Checkout
from tests.gates.gate import layout_options
from tests.gates.padding import checkpoint_for
from tests.targets.support import CPU

CHECKOUT = Checkout(Path(__file__).parents[1])
PACKAGE = "kimi_k3_vl"

# A part may import those to its right. The package's other modules are shared by all of them.
ORDER = ("cli", "server", "runner", "chat", "routing", "targets", "layers", "ops", "csrc")
# Parts beside that line: the highest part of it that each may import, and who may import it.
BRANCHES = {
    "bench": ("runner", {"cli"}),
    "chat": (None, {"cli", "server", "runner"}),
    "demo": ("ops", {"cli"}),
    "tooling": ("routing", {"cli"}),
    "trtllm": ("routing", {"cli"}),
}
STEP_KIND = {
    "num_contexts",
    "num_ctx_tokens",
    "cached_lens",
    "contexts",
    "verifies",
    "classify",
    "StepKind",
}

each_target = pytest.mark.parametrize("target", routing.TARGETS)
each_op = pytest.mark.parametrize("op", all_ops(), ids=lambda op: op.name)


def sources(folder):
    """Module name and text, for each file under `folder`."""
    for path in sorted(folder.rglob("*.py")):
        yield (
            ".".join(path.relative_to(CHECKOUT.package.parent).with_suffix("").parts),
            path.read_text(),
        )


def imports(module, text):
    """Every name that is imported anywhere in a module, in full."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def may_import(module, imported):
    (_, ours, *our_path), (package, theirs, *their_path) = (
        f"{name}..".split(".") for name in (module, imported)
    )
    theirs = "runner" if theirs in importlib.import_module(PACKAGE).__all__ else theirs
    if package != PACKAGE:
        return package != "tensorrt_llm" or ours == "trtllm"
    if ours == theirs:
        return ours != "targets" or our_path[0] == their_path[0]
    if theirs in BRANCHES:
        return ours in BRANCHES[theirs][1]
    if theirs == "targets":
        return ours == "routing"
    if theirs not in ORDER or ours == "__init__":
        return True
    ours = BRANCHES[ours][0] if ours in BRANCHES else ours
    return ours in ORDER and ORDER.index(ours) <= ORDER.index(theirs)


def kind_readers(text):
    """The functions that look at what kind of step they are in."""
    return {
        function.name
        for function in ast.walk(ast.parse(text))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if (isinstance(node, ast.Attribute) and node.attr in STEP_KIND)
        or (isinstance(node, ast.Name) and node.id in STEP_KIND - labels(function))
    }


def labels(function):
    """A constructor may key its table by `StepKind`, since it sees no step."""
    return {"StepKind"} if function.name == "__init__" else set()


def marks_and_parameters(value):
    """Flattens marks, the parameters that they give, and the marks on those."""
    yield value
    if isinstance(value, pytest.Mark | pytest.MarkDecorator):
        value = value.args
    for item in value if isinstance(value, list | tuple) else ():
        yield from marks_and_parameters(item)


def test_the_target_directories_are_the_targets_that_routing_can_return():
    directories = {path.parent.name for path in CHECKOUT.targets.glob("*/*.py")}
    assert sorted(directories) == sorted(routing.TARGETS)


@each_target
def test_a_targets_directory_class_and_layout_agree(target):
    files = drift.source_files(CHECKOUT.targets / target)
    assert {"modeling.py", "weights.py", "requirements.py"} <= set(files)
    model = routing.target_class(target)
    assert (model.name, model.__module__) == (target, f"{PACKAGE}.targets.{target}.modeling")
    assert routing.target_mapping(target) == new_target.parse_layout(target)


@each_target
def test_routing_reaches_each_target(target, tmp_path):
    mapping = routing.target_mapping(target)
    config = ModelConfig.load(checkpoint_for("tiny", mapping, tmp_path))
    assert routing.route(Deployment(config, mapping, "cpu")).target == target


def test_imports_point_one_way():
    packages = {path.parent.name for path in CHECKOUT.package.glob("*/__init__.py")}
    assert packages <= {*ORDER, *BRANCHES}, "give the new package a place in ORDER or BRANCHES"
    assert not [
        f"{module} imports {imported}"
        for module, text in sources(CHECKOUT.package)
        for imported in imports(module, text)
        if not may_import(module, imported)
    ]


@pytest.mark.parametrize(
    ("module", "statement"),
    [
        ("layers.kda", "from kimi_k3_vl.runner import plan"),
        ("layers.kda", "def late():\n    from kimi_k3_vl import routing"),
        ("layers.kda", "from kimi_k3_vl import LLM"),
        ("ops.gemv", "from ..layers.kda import Kda"),
        ("config", "import kimi_k3_vl.ops.gemv"),
        ("targets.a.modeling", "from ..b import weights"),
        ("runner.engine", "from kimi_k3_vl.targets.a import modeling"),
        ("runner.engine", "import tensorrt_llm"),
        ("trtllm.adapter", "from kimi_k3_vl.runner.llm import LLM"),
        ("chat.parser", "from kimi_k3_vl.runner import request"),
        ("server.app", "from kimi_k3_vl.tooling import drift"),
    ],
)
def test_an_import_the_wrong_way_is_caught(module, statement):
    (imported,) = imports(f"{PACKAGE}.{module}", statement)
    assert not may_import(f"{PACKAGE}.{module}", imported)


def test_every_op_is_one_instance_named_after_its_file():
    found = [type(op) for op in all_ops()]
    defined = [cls for cls in Op.__subclasses__() if cls.__module__.startswith(PACKAGE)]
    assert found
    assert set(defined) <= set(found)


@each_op
def test_an_op_is_stateless_and_its_reference_and_checks_take_what_it_does(op):
    assert not vars(op)
    names = list(inspect.signature(op.launch).parameters)
    assert list(inspect.signature(op.reference).parameters) == names
    inspect.signature(op.is_valid).bind(*names)
    inspect.signature(op.is_valid).bind(**dict.fromkeys(names))


@each_op
def test_an_op_has_cells_that_a_gpu_test_drives(op):
    driven = set()
    for path in (CHECKOUT.root / "tests" / "ops").glob("test_*.py"):
        module = vars(importlib.import_module(f"tests.ops.{path.stem}"))
        for test in (value for name, value in module.items() if name.startswith("test_")):
            marks = [module.get("pytestmark"), getattr(test, "pytestmark", None)]
            found = list(marks_and_parameters(marks))
            if any(getattr(mark, "name", None) == "gpu" for mark in found):
                driven.update(cell for cell in found if isinstance(cell, Cell))
    assert op.CELLS
    assert [cell.why for cell in op.CELLS if cell not in driven] == []


@each_target
def test_a_target_declares_the_ops_that_it_calls(target, tmp_path):
    declared = {op.name for op in inspect.getmodule(routing.target_class(target)).OPS}
    ops = {f"{PACKAGE}.ops.{op.name}.{op.name}": op.name for op in all_ops()}
    imported = {name for source in sources(CHECKOUT.targets / target) for name in imports(*source)}
    assert {ops[name] for name in imported & ops.keys()} == declared
    called = set()

    def record(op, args, kwargs):
        called.add(op.name)
        return op.run(*args, **kwargs)

    mapping = routing.target_mapping(target)
    options = layout_options(mapping) | {"modeling_v2": "require", "dtype": "float32"}
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    folder = checkpoint_for("tiny", mapping, tmp_path)
    with LLM(folder, max_seq_len=64, **options) as llm, interposed(record):
        llm.generate([[1]], params)  # a small step, then a decode step
        llm.generate([[1]] * 9, params)  # a generic step, then a wide one
        worker = llm.engine.worker
        batch = Inputs(worker.capacity, 1, CPU).load(
            SchedulerOutput([], [ScheduledRequest([1, 2], 0, 0, [0])])
        )
        worker.ranks.run(
            lambda c: worker.models[c.rank].verify(
                batch, worker.caches[c.rank], AuxLayers((), True)
            )
        )
    assert called == declared | {"kda_prefill"}  # which the generic attention calls


@each_target
def test_only_the_dispatcher_reads_the_steps_kind(target):
    readers = {
        (module.rpartition(".")[2], function)
        for module, text in sources(CHECKOUT.targets / target)
        for function in kind_readers(text)
    }
    assert readers == {("modeling", "classify"), ("modeling", "forward")}


@pytest.mark.parametrize("read", ["batch.num_ctx_tokens", "classify(batch)", "k is StepKind.WIDE"])
def test_another_reader_of_the_steps_kind_is_caught(read):
    assert kind_readers(f"def experts(batch, k):\n    return {read}") == {"experts"}


@each_target
def test_a_target_has_a_listed_gate_named_after_it(target):
    gate = importlib.import_module(f"tests.gates.test_{target}")
    assert target == gate.TARGET
    assert any(name.startswith(f"test_{target}_") for name in vars(gate))
    listed_in = {
        block.context
        for block in testdb.load_directory(CHECKOUT.test_lists)
        if any(CHECKOUT.root / entry.path == CHECKOUT.gate(target) for entry in block.entries)
    }
    assert {"l0_cpu", "l0_h200", "l0_b200"} <= listed_in
