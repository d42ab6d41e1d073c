"""The modules of the first release that have left the root. They still import by their old names, to the same objects.

After a module's new name come the modules that have taken over some of its functions.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MOVED = {
    **{name: [f"planning.{name}"] for name in ("banner", "needs", "traffic")},
    **{name: [f"running.{name}"] for name in ("export", "identity", "report", "rescue")},
    **{name: [f"modeling.{name}"] for name in ("architecture", "attention", "probes", "recompute")},
    **{name: [f"reading.{name}"] for name in ("decoding", "fields", "records")},
    **{name: [f"runtime.{name}"] for name in ("console", "link", "network", "shares", "storage")},
    "chat": ["tokenizing.chat", "tokenizing.template", "tokenizing.first_release"],
    "dry_run": ["planning.dry_run", "planning.pace"],
    "hardware": ["runtime.hardware", "runtime.clock", "runtime.memory"],
    "plan": ["planning.plan", "techniques.local_steps", "techniques.pipeline", "techniques.shard"],
    "prepare": ["planning.prepare", "techniques.pipeline"],
    "run": ["running.run", "running.report", "running.summary"],
    "run_folder": ["running.run_folder", "techniques.federated"],
    "tokenizer": ["tokenizing.tokenizer"],
    "tokens": ["tokenizing.tokens", "tokenizing.cache"],
}


class OldNames:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in MOVED:
            return None
        earlier = list(takewhile(lambda folder: Path(folder).resolve() != ROOT, sys.path))
        own = PathFinder.find_spec(name, earlier)  # a user's file of that name came first then, too
        return own if own and own.origin else ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        home, *heirs = MOVED[placeholder.__name__]

        def inherited(name: str) -> Any:
            if name == "__all__":  # for `import *`
                return [key for part in (home, *heirs) for key in vars(import_module(part)) if not key.startswith("_")]
            for heir in () if name.startswith("_") else map(import_module, heirs):
                if name in vars(heir):
                    return vars(heir)[name]
            raise AttributeError(f"module {home!r} has no attribute {name!r}")

        sys.modules[placeholder.__name__] = module = import_module(home)
        vars(module)["__getattr__"] = inherited


sys.meta_path.insert(0, OldNames())
