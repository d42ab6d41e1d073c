"""What PC 0 gives to a PC that joins: its versions, its flags and its models. That PC takes none of it on trust."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata, util
from pathlib import Path
from subprocess import run
from typing import Any

import config
from checkpoint import Saved
from config import Config, spelling
from errors import UserError, refusal
from flags import flag_file
from flags.arguments import ON_PC_0, REWARDS, Resume
from flags.checks import BUILT_IN
from modeling import architecture, fingerprint
from planning import inputs, received
from reading.adapters import adapter_settings
from run_files import base_files, origin
from system import checksums, console, hub

ROOT = Path(__file__).resolve().parent.parent
FILES = ("model", "tokenizer", "teacher", "chat_template", "prompts")  # the flags that may name something to send
CONSENT = ("trust_remote_code", "trusted_network", "no_secure_sum")  # each PC's owner has to type these
SHARED = {*config.flag_defaults()} - {*config.flags_that_are(Resume.PER_PC), *CONSENT, "eval_only"}
SHARED |= {"timeout", "skip_merge", "compile"}
PRIVACY = ("epsilon", "noise_multiplier", "delta")  # a client types these too, since they may take the masks' place
EXTRAS = {"lora": "peft", "quantize": "bitsandbytes", "lean": "bitsandbytes", "teacher_quantize": "bitsandbytes"}
EXTRAS |= {"epsilon": "opacus", "noise_multiplier": "opacus"}
_AT_THE_ROOT = (  # by name, since the user's own scripts lie there too
    *("train_ddp", "data", "model", "optim", "loss", "config", "checkpoint", "control"),
    *("corpus", "job", "technique", "strategy", "objective", "errors", "launch"),
)
_NOT_A_FILE = rf"char|bpe:\d+|{BUILT_IN}|{received.HUB_NAME}"  # a kind of tokenizer, or a name on the Hub
Fetch = Callable[[str], Iterator[bytes]]  # from a file's SHA-256 to its content


def versions() -> dict[str, str]:
    """hometrain is known by the hash of its code, since a checkout has no version number."""
    paths = sorted(path for folder in ROOT.glob("*/__init__.py") for path in folder.parent.glob("*.py"))
    paths += [ROOT / f"{name}.py" for name in _AT_THE_ROOT]
    code = hashlib.sha256(b"".join(path.read_bytes().replace(b"\r", b"") for path in paths)).hexdigest()
    return {"hometrain": code} | {name: metadata.version(name).partition("+")[0] for name in ("torch", "transformers")}


def make(cfg: Config, saved: Saved | None, paths: dict[str, Path]) -> dict[str, Any]:
    """Describe the run, and add each file that may be fetched to `paths`, by its SHA-256."""
    now = vars(cfg) | inputs.places(cfg, saved)
    spec = config.ModelSpec.of(now)
    architecture.load_config(spec)  # a mistake in --model is named before anybody is invited

    def described(name: str, has_weights: bool, base: str | None = None) -> Any:
        if re.fullmatch(r"char|bpe:\d+", name) or not (top := Path(name).expanduser()).exists():
            return name
        files = _files_of(top, has_weights) if top.is_dir() else {top.name: top}
        sums = {name: checksums.remembered_sha256(path) for name, path in files.items()}
        paths.update({sums[name]: path for name, path in files.items()})
        return {
            "name": top.resolve().name * top.is_dir(),
            "files": {name: [sums[name], path.stat().st_size] for name, path in files.items()},
            "base": adapter_settings(name) and described(base or origin.base_of(name), has_weights),
        }

    named = {name: now[name] for name in FILES if now[name] and (name in cfg.typed or name == "model")}
    with_weights = {"teacher", *["model"] * (not cfg.from_scratch)}
    has_own_data = cfg.technique == "federated"
    shared = SHARED if cfg.lean else SHARED - {"compile"}  # only with --lean does it change the result
    return {
        "versions": versions(),
        "commit": _commit(),
        "flags": {name: value for name, value in cfg.typed.items() if name in shared},
        "reward": _without_files(cfg.reward),
        "consent": [name for name in CONSENT if cfg.typed.get(name)],
        "data": {name: 0 if has_own_data else len(getattr(cfg, name)) for name in ("data", "val_data")},
        "files": {
            flag: described(name, flag in with_weights, spec.base if flag == "model" else None)
            for flag, name in named.items()
            if not (has_own_data and flag == "prompts")
        },
    }


def _without_files(rewards: Sequence[str]) -> list[str]:
    """A PC runs no code but its own user's, so PC 0 scores the replies."""
    return [name if name in REWARDS else ON_PC_0 for name in rewards]


def _commit() -> str:
    if not (ROOT / ".git").exists():
        return ""
    return run("git rev-parse HEAD", shell=True, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def _files_of(folder: Path, has_weights: bool) -> dict[str, Path]:
    """The files that belong to the model. Its folder may hold anything else, such as the user's data."""
    wanted = [*base_files.SMALL_FILES, "adapter_config.json", *["*.index.json"] * has_weights]
    wanted += ["*.py"] * any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json"))
    found = [path for path in folder.glob("[!.]*") if path.is_file() and base_files.matches(path, wanted)]
    found += folder.glob(f"{hub.MORE_TEMPLATES}*.jinja")
    found += fingerprint.contents(str(folder))[1] if has_weights else []
    return {str(path.relative_to(folder)): path for path in found}


def check(offer: dict[str, Any], own: dict[str, Any]) -> None:
    """Refuse a run that this PC cannot take part in, before anything is fetched. `own` has the flags typed here."""
    ours, pip = versions(), (console.python(), "-m", "pip", "install")
    if offer["versions"]["hometrain"] != ours["hometrain"]:
        fix = "install the same one on both"
        if re.fullmatch("[0-9a-f]{40}", offer["commit"]) and _commit() not in ("", offer["commit"]):
            git = console.command("git", "-C", ROOT)
            fix = f"run: {git} fetch && {git} checkout {offer['commit'][:12]}"
        raise UserError(f"PC 0 has another version of hometrain; {fix}")
    for name in ("torch", "transformers"):
        if (theirs := re.sub(r"[^\w.]", "", offer["versions"][name])).split(".")[:2] != ours[name].split(".")[:2]:
            install = console.command(*pip, f"{name}=={theirs}")
            raise UserError(f"PC 0 has {name} {theirs}, and this PC {ours[name]}; run: {install}")
    for flag, package in EXTRAS.items():
        if offer["flags"].get(flag) and not util.find_spec(package):
            raise UserError(
                f"PC 0's {spelling(flag)} needs {package}; install it with: {console.command(*pip, package)}"
            )
    for name in CONSENT:
        if name in offer["consent"] and not own.get(name):
            raise UserError(f"PC 0 has given {spelling(name)}, which lowers this PC's guard; add it here if you agree")
        if own.get(name) and name not in offer["consent"]:
            raise UserError(f"PC 0 has not given {spelling(name)}; drop it here")
    if offer["flags"].get("federated"):
        _check_as_a_client(offer, own)
    elif own.get("data") or own.get("val_data"):
        raise UserError("this run is not federated, so PC 0 sends its own data; drop --data and --val-data")


def _check_as_a_client(offer: dict[str, Any], own: dict[str, Any]) -> None:
    if not own.get("data"):
        raise UserError("this run is federated, so each PC trains on its own files; add --data")
    for name in PRIVACY:
        if (theirs := offer["flags"].get(name)) and theirs != own.get(name):
            raise UserError(
                f"PC 0 has given {spelling(name)} {theirs}, which sets what this PC's updates give away; "
                "give the same here if you agree"
            )
    if offer.get("is_older_than_its_code") and not own.get("out"):
        raise UserError(
            "this run began before its code was made, and a client keeps its optimizer and its privacy ledger in its "
            "own folder; give --out the folder that this PC used, or a new one if it has never taken part"
        )


def to_type(offer: dict[str, Any]) -> list[str]:
    """What a PC has to add to --join."""
    more = list(map(spelling, offer["consent"]))
    if not offer["flags"].get("federated"):
        return more
    more += flag_file.words_of({name: offer["flags"][name] for name in PRIVACY if offer["flags"].get(name)})
    return ["--data", "ITS_FILES", *more, *["--out", "ITS_OLD_FOLDER"] * bool(offer.get("is_older_than_its_code"))]


def words(offer: dict[str, Any], own: dict[str, Any], fetch: Fetch) -> list[str]:
    """PC 0's flags for this PC, with the files that they name fetched into its cache. `own` flags take their place."""
    if unknown := (offer["flags"].keys() - SHARED) | (offer["files"].keys() - {*FILES}):
        raise refusal(f"the flag {spelling(min(unknown))}")
    flags = offer["flags"] | {"reward": _without_files(offer["reward"])}
    flags |= {name: [f"pc0:{n + 1}" for n in range(offer["data"][name])] for name in ("data", "val_data")}
    for flag, what in offer["files"].items():
        if flag not in own:
            flags[flag] = _place(flag, what, own, fetch)
    found = []
    for name, *values in flag_file.lines({name: value for name, value in flags.items() if value not in (None, [])}):
        # In a list, such a value would be read as a flag, or later, in the run's flags.txt, as a file of flags.
        if values[1:] and any(re.match("(?s)-|@.*/", value) for value in values):
            raise refusal(f"{name} {' '.join(values)}")
        found += [f"{name}={values[0]}"] if len(values) == 1 else [name, *values]
    return found


def _place(flag: str, what: Any, own: dict[str, Any], fetch: Fetch) -> str:
    if isinstance(what, str):
        if flag == "prompts" or not re.fullmatch(_NOT_A_FILE, what):
            raise refusal(f"{spelling(flag)} {what}")
        if os.path.lexists(what):
            raise UserError(
                f"PC 0 means {what} on the Hub, and this folder has a file of that name; "
                f"join from another folder, or give {spelling(flag)} {console.quoted(what)} to use that file"
            )
        return what
    base = what["base"] and _place(flag, what["base"], own, fetch)
    folder = what["name"] and re.sub(r"^\W|[^\w.-]", "_", what["name"]) + "/"
    files = {f"{folder}{name}": facts for name, facts in what["files"].items()}
    if not own.get("trust_remote_code"):
        files = {name: facts for name, facts in files.items() if not name.lower().endswith(".py")}
    if any(Path(name).name.lower() == origin.FILE for name in files):  # it could name any folder here as a base
        raise refusal(origin.FILE)

    def finish(entry: Path) -> None:
        if settings := adapter_settings(str(entry / folder)):
            settings["base_model_name_or_path"] = base or BUILT_IN
            (entry / folder / "adapter_config.json").write_text(json.dumps(settings), encoding="utf-8")
        for file in entry.rglob("*") if not own.get("trust_remote_code") else ():
            if file.name.lower() in received.SETTINGS:
                received.check_settings(file)

    entry = received.files(flag.replace("_", " "), files, fetch, finish, [base, own.get("trust_remote_code")])
    return str(entry.absolute() / (folder or next(iter(files))))
