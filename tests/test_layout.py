"""The folders import one way, no files import each other, and a technique's flags are read in its own file.

Each guard is a function from the source to its faults. It must find none in ours, and must find one that is planted.
"""

import ast
import graphlib
import re
from functools import cache

import pytest
from harness import FOLDERS, ROOT

NOT_THE_PRODUCT = ("tests", "bench", "build", "runs")
FILES = [*ROOT.glob("*.py"), *(path for path in ROOT.glob("[!.]*/*.py") if path.parent.name not in NOT_THE_PRODUCT)]
SOURCE = {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text() for path in FILES}


@cache
def named_in_imports(text):
    found = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found


def imports(source, name):
    """The modules that it imports anywhere, also inside a function. Importing from a folder runs its __init__.py."""
    found = named_in_imports(source[name])
    return found | {f"{each.split('.')[0]}.__init__" for each in found} - {name}


def imported_from(source, folder):
    return {each.split(".")[0] for name in source if name.startswith(f"{folder}.") for each in imports(source, name)}


def circles(source):
    try:
        graphlib.TopologicalSorter({name: imports(source, name) & source.keys() for name in source}).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def importers_of_the_script(source):
    return [name for name in source if "train_ddp" in imports(source, name)]


def unlisted_folders(source):
    return {name.split(".")[0] for name in source if "." in name} - {*FOLDERS, "examples"}


def imports_upwards(source):
    return [folder for number, folder in enumerate(FOLDERS) if imported_from(source, folder) & {*FOLDERS[:number]}]


def imports_that_a_folder_must_do_without(source):
    forbidden = {
        "flags": {"config", "torch"},
        "reading": {"config", "torch"},
        "system": {"config"},
        "techniques": {"objective", "objectives"},
        "objectives": {"technique", "techniques", "strategy"},
        "examples": {name.split(".")[0] for name in source},
    }
    return [(folder, name) for folder, names in forbidden.items() for name in names & imported_from(source, folder)]


def flags_read_outside_their_folder(source):
    flags = {
        "techniques": "shard|offload|pipeline|compress|powersgd|local_steps|outer_|federated|private|epsilon|noise_",
        "objectives": "dpo|balance_loss|teacher",
    }
    return [
        name
        for folder, names in flags.items()
        for name, text in source.items()
        if not name.startswith((f"{folder}.", "config", "flags.checks")) and re.search(rf"cfg\.({names})", text)
    ]


def imports_by_name(source):
    allowed = {"planning.technique_choice", "planning.objective_choice", "errors"}  # the last is for the extras
    return [
        name
        for name, text in source.items()
        if re.search(r"(import_module|__import__)\(", text) and name not in allowed
    ]


PLANTED = [
    (circles, "system.console", "def later():\n    import errors"),
    (circles, "system.__init__", "import job"),
    (importers_of_the_script, "running.run", "from train_ddp import fit"),
    (unlisted_folders, "compat.names", ""),
    (imports_upwards, "modeling.parts", "from planning import records"),
    (imports_that_a_folder_must_do_without, "reading.fields", "import torch.nn"),
    (imports_that_a_folder_must_do_without, "system.console", "from config import Config"),
    (imports_that_a_folder_must_do_without, "techniques.shard", "from objectives import dpo"),
    (imports_that_a_folder_must_do_without, "objectives.dpo", "import strategy"),
    (imports_that_a_folder_must_do_without, "examples.minimal_ddp", "import loss"),
    (flags_read_outside_their_folder, "planning.banner", "cfg.pipeline"),
    (flags_read_outside_their_folder, "techniques.shard", "cfg.dpo"),
    (imports_by_name, "job", "import_module('model')"),
]


@pytest.mark.parametrize("guard", dict.fromkeys(guard for guard, _, _ in PLANTED))
def test_the_source_passes(guard):
    assert not guard(SOURCE)


@pytest.mark.parametrize(("guard", "name", "fault"), PLANTED)
def test_a_planted_fault_is_found(guard, name, fault):
    assert guard(SOURCE | {name: f"{SOURCE.get(name, '')}\n{fault}\n"})
