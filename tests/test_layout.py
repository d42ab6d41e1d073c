"""The folders import one way, no files import each other, and a technique's flags are read in its own file."""

import ast
import graphlib
import re

from harness import FOLDERS, ROOT, SOURCES

NAMES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES}


def imports(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {name if (name := f"{node.module}.{alias.name}") in NAMES else node.module for alias in node.names}
    return found


def test_no_two_files_import_each_other_even_by_way_of_others():
    graph = {name: imports(path) & NAMES.keys() for name, path in NAMES.items()}
    assert list(graphlib.TopologicalSorter(graph).static_order())
    assert not [name for name, imported in graph.items() if "train_ddp" in imported]


def test_a_folder_imports_only_those_below_it():
    for number, folder in enumerate(FOLDERS):
        imported = {name.split(".")[0] for path in ROOT.glob(f"{folder}/*.py") for name in imports(path)}
        assert imported.isdisjoint(FOLDERS[:number]), folder
        assert folder not in ("reading", "runtime") or "config" not in imported
        assert folder != "reading" or "torch" not in imported


def test_the_example_imports_nothing_of_ours():
    assert imports(ROOT / "examples" / "minimal_ddp.py").isdisjoint(NAMES)


def test_only_config_and_the_techniques_read_their_flags():
    flags = (
        "shard|offload|pipeline|compress|powersgd|local_steps|outer_|federated|private|epsilon|noise_mult|splits_model"
    )
    core = [path for path in SOURCES if path.parent.name != "techniques" and path.name != "config.py"]
    assert not [path.name for path in core if re.search(rf"cfg\.({flags})", path.read_text())]
