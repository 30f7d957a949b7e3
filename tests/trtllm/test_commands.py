"""`kimi-k3 trtllm`, and the example files."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorrt_llm._torch import distributed
from tensorrt_llm._torch.models import modeling_kimi_k3_vl, modeling_utils

from kimi_k3_vl import routing
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config.model import ARCHITECTURES, ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.trtllm import OWN_MODE_VARIABLE, check
from tests import oracle
from tests.runner.processes import KIMI_K3

ROOT = Path(__file__).parents[2]
STAND_IN = Path(__file__).with_name("stand_in")

# What trtllm-serve does with --custom_module_dirs, and what a fresh worker is then told.
DRIVER = """
import importlib, json, os, pathlib, sys
from tensorrt_llm._torch.models import modeling_utils
entry = pathlib.Path(sys.argv[sys.argv.index("--custom_module_dirs") + 1])
sys.path.insert(0, str(entry.parent))
importlib.import_module(entry.name)
modules = json.dumps(modeling_utils.export_external_model_modules())
os.execv(sys.executable, [sys.executable, "-c", sys.argv[1], modules])
"""
WORKER = """
import json, sys
from tensorrt_llm._torch.models import modeling_utils
modules = json.loads(sys.argv[1])
modeling_utils.register_external_model_modules(modules)
assert "kimi_k3_vl" not in sys.modules
print(json.dumps({n: modeling_utils.get_registered_model_class(n).__module__ for n in modules}))
"""
TRTLLM = "trtllm launch trtllm-llmapi-launch trtllm-serve"
ECHO = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


def program(folder, name, text):
    (folder / name).write_text(f"#!{sys.executable}\n{text}")
    (folder / name).chmod(0o755)


def run(command, folder, **variables):
    """With the programs in `folder`, and the stand-in as the installed host."""
    environment = {k: v for k, v in os.environ.items() if not k.endswith("MODELING_V2")} | {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(STAND_IN), *sys.path]),
    }
    reply = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    assert reply.returncode == 0, reply.stdout + reply.stderr
    return reply.stdout


def test_a_worker_of_a_launched_host_finds_the_factory_by_its_modules_name(tmp_path):
    program(tmp_path, "trtllm-serve", DRIVER)
    command = [*KIMI_K3, "trtllm", "launch", "trtllm-serve", WORKER]
    found = json.loads(run(command, tmp_path, TRTLLM_MODELING_V2="require"))
    assert found == dict.fromkeys(ARCHITECTURES, "kimi_k3_vl.trtllm.factory")


@pytest.mark.parametrize(("given", "mode"), [(" Require", "require"), ("", "off")])
def test_launch_hides_the_variable_from_the_host_and_leaves_off_without_the_adapter(
    tmp_path, given, mode
):
    program(tmp_path, "trtllm-llmapi-launch", ECHO)
    host = ["trtllm-serve", "a model", "--config", "k3.yaml", "--help"]
    command = [*KIMI_K3, "trtllm", "launch", "trtllm-llmapi-launch", *host]
    arguments, environment = json.loads(run(command, tmp_path, TRTLLM_MODELING_V2=given))
    assert arguments[:6] == host + ["--custom_module_dirs"] * (mode != "off")
    assert environment[OWN_MODE_VARIABLE] == mode
    assert routing.MODE_VARIABLE not in environment


@pytest.mark.parametrize(
    ("command", "mode", "message"),
    [
        ([], "auto", "must run trtllm-serve or trtllm-bench"),
        (["python", "script.py"], "auto", "must run trtllm-serve or trtllm-bench"),
        (["trtllm-llmapi-launch", "trtllm-serve"], "auto", "trtllm-llmapi-launch was not found"),
        (["trtllm-serve"], "on", "TRTLLM_MODELING_V2 is 'on'"),
    ],
)
def test_launch_says_why_it_cannot(command, mode, message, tmp_path, monkeypatch, capsys):
    program(tmp_path, "trtllm-serve", ECHO)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(routing.MODE_VARIABLE, mode)
    monkeypatch.setattr(os, "execvpe", lambda *arguments: pytest.fail(f"ran {arguments[1]}"))
    assert main(["trtllm", "launch", *command]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--config {}", "--extra_llm_api_options={}"])
def test_launch_declines_a_sharded_cache_by_name(flag, tmp_path, capsys):
    (config := tmp_path / "k3.yaml").write_text("decode_context_parallel_size: 8")
    assert main(["trtllm", "launch", "trtllm-serve", "model", *flag.format(config).split()]) == 2
    assert "option decode_context_parallel_size is set" in capsys.readouterr().err


def test_check_passes_a_host_that_has_everything(tmp_path):
    assert "stand.in has every name" in run([*KIMI_K3, "trtllm", "check"], tmp_path)


def test_check_lists_all_that_differs(monkeypatch, capsys):
    monkeypatch.delattr(modeling_kimi_k3_vl, "KimiK3VisionModel")
    monkeypatch.setattr(distributed, "reducescatter", lambda input, mapping, axis: None)
    monkeypatch.setattr(distributed, "allgather", lambda input, mapping, axis: None)
    assert check.main() == 1
    _, *lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3
    assert lines[0].endswith("distributed.reducescatter does not take dim")
    assert lines[1].endswith("distributed.allgather does not take dim")
    assert "KimiK3VisionModel cannot be imported" in lines[2]


def test_check_covers_every_name_that_the_adapter_imports_from_the_host():
    imported = {
        f"{node.module}.{name.name}".removeprefix("tensorrt_llm.")
        for path in Path(check.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tensorrt_llm")
        for name in node.names
    }
    listed = {entry.replace(":", ".") for entry in check.CONTRACT}
    assert imported <= listed | {entry.partition(":")[0] for entry in check.CONTRACT}


def test_check_refuses_a_release_before_the_least(monkeypatch, capsys):
    monkeypatch.setattr("tensorrt_llm.__version__", "1.3.0rc9")
    assert check.main() == 1
    assert "1.3.0rc9 is too old: the adapter needs 1.3.0rc26" in capsys.readouterr().out


def test_check_notices_a_registry_that_keeps_the_built_in_class(monkeypatch, capsys):
    built_in = modeling_kimi_k3_vl.KimiK3ForConditionalGeneration
    monkeypatch.setattr(modeling_utils, "get_registered_model_class", lambda name: built_in)
    assert check.main() == 1
    assert "does not resolve KimiK3ForConditionalGeneration" in capsys.readouterr().out


def test_check_says_how_to_install_a_missing_host(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    assert check.main() == 2
    assert "pip install '.[trtllm]'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, name) for name in routing.TARGETS[:2]), ("b300_1x8", "tp8_moetp8ep1")],
)
def test_an_example_file_routes_to_the_target_that_it_is_named_after(name, target):
    options = Options.load(ROOT / "examples" / f"{name}.yaml")
    deployment = options.deployment(ModelConfig.load(oracle.HERE / "heads128"), "sm_100")
    assert routing.route(deployment).target == target
    assert options.modeling_v2 is None  # TensorRT-LLM would take it for its own targets.
    assert "kv_cache_config.mamba_state_config.periodic_snapshot_interval" in options.ignored_keys


@pytest.mark.parametrize(("engine", "start"), [("trtllm", TRTLLM), ("embedded", "serve")])
def test_the_slurm_script_starts_either_host_with_the_same_file(tmp_path, engine, start):
    program(tmp_path, "srun", ECHO)
    script = ["bash", ROOT / "examples" / "serve.sbatch", "/k3", "k3.yaml", "--port", "9"]
    variables = {"ENGINE": engine, "SRUN_FLAGS": "--container-image=k3 --label"}
    arguments, environment = json.loads(run(script, tmp_path, **variables))
    assert "--container-image=k3 --label kimi-k3" in " ".join(arguments)
    command = " ".join(arguments[arguments.index("kimi-k3") :])
    assert command == f"kimi-k3 {start} /k3 --config k3.yaml --port 9"
    assert environment[routing.MODE_VARIABLE] == "require"


def test_the_documented_mpirun_line_passes_its_variables_to_a_node_that_has_none(tmp_path):
    program(tmp_path, "mpirun", "import os, sys; os.execve('/usr/bin/env', sys.argv[5:], {})")
    program(tmp_path, "kimi-k3", ECHO)
    page = (ROOT / "docs" / "deployment.md").read_text()
    function = re.search(r"^on_cluster\(\) \{.*?^\}", page, re.MULTILINE | re.DOTALL)[0]
    command = ["bash", "-c", f"{function}\non_cluster serve 'a model'"]
    arguments, environment = json.loads(run(command, tmp_path, KIMI_K3_CACHE="/our kernels"))
    assert arguments == ["serve", "a model"]
    assert environment["KIMI_K3_CACHE"] == "/our kernels"
    assert environment[routing.MODE_VARIABLE] == "require"


def test_each_documented_sbatch_line_starts_its_files_ranks_in_a_host_that_runs_them(tmp_path):
    program(tmp_path, "srun", ECHO)
    page = (ROOT / "docs" / "deployment.md").read_text().replace("\\\n", "")
    lines = re.findall(r"^sbatch --nodes=(\d+) --gpus-per-node=(\d+) +(.*)", page, re.MULTILINE)
    assert len(lines) >= 4
    for nodes, gpus, rest in lines:
        script, model, file, *flags = rest.split()
        command = ["bash", ROOT / script, model, ROOT / file, *flags]
        arguments, _ = json.loads(run(command, tmp_path, SLURM_GPUS_PER_NODE=f"any:{gpus}"))
        mapping = Options.load(ROOT / file).mapping
        assert f"--ntasks-per-node={gpus}" in arguments
        assert int(nodes) * int(gpus) == mapping.world_size
        assert f"kimi-k3 {TRTLLM if mapping.pp_size == 1 else 'serve'} " in " ".join(arguments)
