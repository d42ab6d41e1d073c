"""The process in which a user's reward function runs. It takes a call as a line of JSON, and answers with one.

It is started as a script, and imports nothing of ours, so that the user's file may have any name.
"""

import asyncio
import importlib.util
import inspect
import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


class Mistake(Exception):
    pass


def load(path: str, name: str) -> Any:
    if not os.path.isfile(path):
        raise Mistake("is not a file")
    sys.path[0] = os.path.dirname(path)  # as if it had been started itself
    spec: Any = importlib.util.spec_from_file_location("reward_file", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise Mistake(f"has no function {name}; FILE:NAME takes another, and it has {', '.join(own) or 'none'}")
    return function


def call(function: Any, given: dict[str, Any], loop: asyncio.AbstractEventLoop) -> list[float | None]:
    count, parameters = len(given["completions"]), inspect.signature(function).parameters
    given["trainer_state"] = SimpleNamespace(**given["trainer_state"])
    given |= dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
    given |= {name: given[name.lower()] for name in parameters if name not in given and name.lower() in given}
    if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
        given = {name: value for name, value in given.items() if name in parameters}
    scores = function(**given)
    scores = loop.run_until_complete(scores) if inspect.isawaitable(scores) else scores
    if not hasattr(scores, "__len__") or len(scores) != count:
        raise Mistake(f"returned {repr(scores)[:60]}, and not a list of {count} rewards, one for each completion")
    for score in scores:
        if not (score is None or (hasattr(score, "__float__") and math.isfinite(score))):
            raise Mistake(f"returned {repr(score)[:60]}, and not a finite number or None")
    return [None if score is None else float(score) for score in scores]


def attempt(path: str, work: Callable[[], Any], first_line: int = 0) -> dict[str, Any]:
    try:
        return {"scores": work()}
    except Mistake as error:
        return {"error": f"the reward {path}{f', line {first_line},' if first_line else ''} {error}"}
    except BaseException as error:  # it may call sys.exit, and a time-out comes as KeyboardInterrupt
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f", line {own[-1].lineno} ({own[-1].line})" if own else ""
        return {"error": f"the reward {path}{where}: {type(error).__name__}" + f": {error}" * bool(str(error))}


def main() -> None:
    stem, _, name = sys.argv.pop().rpartition(".py")
    path, found = f"{stem}.py", []
    # The function gets neither pipe: what it prints goes to the terminal, and it has no input.
    calls, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def answer(result: dict[str, Any]) -> None:
        sys.stdout.flush()
        print(json.dumps(result), file=answers, flush=True)

    answer(attempt(path, lambda: found.append(load(path, name.removeprefix(":") or "reward"))))
    loop = asyncio.new_event_loop()
    for line in calls if found else ():
        first_line = getattr(getattr(found[0], "__code__", None), "co_firstlineno", 0)
        answer(attempt(path, lambda: call(found[0], json.loads(line), loop), first_line))  # noqa: B023


if __name__ == "__main__":
    main()
