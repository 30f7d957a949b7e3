"""What the project claims about its own structure. None of it needs a GPU."""

import ast
import graphlib
import importlib
import importlib.util
import inspect
from pathlib import Path

import pytest

from kimi_k3_vl import LLM, SamplingParams, routing
from kimi_k3_vl.config import thresholds
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.ops.core.op import Op, all_ops, interposed
from kimi_k3_vl.tooling import drift, new_target, testdb
from kimi_k3_vl.tooling.checkout import Checkout
from tests.gates.gate import layout_options
from tests.gates.padding import checkpoint_for

CHECKOUT = Checkout(Path(__file__).parents[1])
PACKAGE = "kimi_k3_vl"

# A part may import itself and the parts of later rows.
ORDER = (
    {"__init__", "cli"},
    {"server", "bench", "tooling", "trtllm", "demo"},
    {"runner"},
    {"dry_run", "chat"},
    {"routing"},
    {"targets"},
    {"layers"},
    {"distributed", "weights"},
    {"ops"},
    {"csrc", "batch"},
    {"config"},
    {"errors"},
)
DEPTH = {part: depth for depth, parts in enumerate(ORDER) for part in parts}
# These parts reach no higher than the one named.
CEILINGS = {"trtllm": "dry_run", "tooling": "routing", "demo": "chat", "chat": "config"}
# TensorRT-LLM calls the first four, and uvicorn the last.
HOOKS = {
    "initialize_dummy_state",
    "post_load_weights",
    "validate_multimodal_request_data",
    "validate_request",
    "capture_signals",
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
    if package != PACKAGE:
        return package != "tensorrt_llm" or ours == "trtllm"
    theirs = theirs if theirs in DEPTH else "__init__"
    if ours == theirs:
        return ours != "targets" or our_path[0] == their_path[0]
    if theirs == "targets":
        return ours == "routing"
    if theirs == "__init__":
        return ours == "cli"
    return DEPTH[theirs] >= (DEPTH[CEILINGS[ours]] if ours in CEILINGS else DEPTH[ours] + 1)


def find_cycle(modules):
    """Some modules that import each other in a ring, also inside functions or for types."""
    names = {name.removesuffix(".__init__"): name for name in modules}

    def owner(imported):
        return names.get(imported) or names.get(imported.rpartition(".")[0])

    graph = {
        m: {owner(name) for name in imports(m, text)} - {None, m} for m, text in modules.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def is_decision(node, function):
    """A read of the step's kind, or a comparison of a size."""
    if isinstance(node, ast.Compare):
        sizes = ("len(", "MAX_", ".shape", "num_tokens")
        return any(word in ast.unparse(node) for word in sizes)
    if isinstance(node, ast.Name):
        return node.id in STEP_KIND - labels(function)
    return isinstance(node, ast.Attribute) and node.attr in STEP_KIND


def kind_readers(text):
    """The functions that look at what kind of step they are in."""
    return {
        function.name
        for function in ast.walk(ast.parse(text))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if is_decision(node, function)
    }


def labels(function):
    """A constructor may key its table by `StepKind`, since it sees no step."""
    return {"StepKind"} if function.name == "__init__" else set()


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
    parts = {module.split(".")[1] for module, _ in sources(CHECKOUT.package)}
    assert parts == set(DEPTH), "give each part of the package a place in ORDER"
    assert len(list(CHECKOUT.package.glob("*.py"))) <= 6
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
        ("ops.gemm.gemv", "from ...layers.kda import Kda"),
        ("weights.shard", "from kimi_k3_vl.distributed import ranks"),
        ("batch", "from kimi_k3_vl.runner import request"),
        ("config.model", "import kimi_k3_vl.ops.gemv"),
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


def test_no_modules_import_each_other():
    assert find_cycle(dict(sources(CHECKOUT.package))) is None
    assert find_cycle({"p.a": "from p.b import x", "p.b": "def late():\n    from p import a"})


def test_the_architecture_page_shows_every_folder():
    page = (CHECKOUT.root / "docs" / "architecture.md").read_text()
    folders = {path.parent.name for path in CHECKOUT.package.rglob("__init__.py")} - {PACKAGE}
    assert [name for name in folders - {*routing.TARGETS} if f"{name}/" not in page] == []


def test_no_function_is_left_for_tests_alone_to_call():
    """It goes by name. A decorator registers a function, and other libraries call their hooks."""

    def nodes(*folders):
        paths = (path for folder in folders for path in (CHECKOUT.root / folder).rglob("*.py"))
        return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]

    package = nodes("models")
    everywhere = package + nodes("examples", "benchmarks")
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in everywhere}
    unused = {
        node.name
        for node in package
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and not any(isinstance(decorator, ast.Call) for decorator in node.decorator_list)
        and not node.name.startswith(("__", "pytest_"))
        and node.name not in used
    }
    assert unused <= HOOKS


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


@each_target
def test_every_op_that_a_target_calls_has_cells(target, tmp_path, monkeypatch):
    """The ops come from served steps, and the certified ones from what `kimi-k3 check` runs."""
    monkeypatch.setattr(thresholds, "MAX_ONE_SHOT_BYTES", 0)
    called = set()

    def record(op, args, kwargs):
        called.add(op)
        return op.run(*args, **kwargs)

    mapping = routing.target_mapping(target)
    options = layout_options(mapping) | {"modeling_v2": "require", "dtype": "float32"}
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    folder = checkpoint_for("tiny", mapping, tmp_path)
    with LLM(folder, max_seq_len=128, **options) as llm, interposed(record):
        llm.generate([[1]], params)
        llm.generate([[1] * 15] * 9, params)
    assert {"gemv", "embed_norm", "push", "grouped_experts"} <= {op.name for op in called}
    assert called <= {op for op in all_ops() if op.CELLS}


@each_target
def test_only_the_dispatcher_reads_the_steps_kind(target):
    readers = {
        (module.rpartition(".")[2], function)
        for module, text in sources(CHECKOUT.targets / target)
        for function in kind_readers(text)
    }
    assert readers - {("decode_drafter", "classify")} == {
        ("modeling", "classify"),
        ("modeling", "forward"),
    }


@pytest.mark.parametrize(
    "read",
    [
        "batch.num_ctx_tokens",
        "classify(batch)",
        "k is StepKind.DECODE",
        "len(k) > 8",
    ],
)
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
