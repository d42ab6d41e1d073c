"""The three ways into a run of several PCs: invite the others, join with a code, or meet by --node-rank."""

import asyncio
import hashlib
import json
import os
import secrets
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import checkpoint
import config
from config import Config
from errors import UserError, refusal
from joining import offer, ssh
from joining.agent import SETTLE, Agent, Task
from joining.code import MOST_PCS, PUBLIC, SECRET_BYTES, Code
from joining.rendezvous import LOOK, RETRY, Rendezvous, token
from reading.upgrade import newest_state
from running import repeated_command
from running.summary import training_command
from system import checksums, console, launcher, network, private, storage
from tokenizing import cache

PORT = 29500
INVITATION = ".invitation"  # in PC 0's --out: the secret, and the number that each PC was given
Command = Callable[[Config, list[str]], list[str]]  # from a run's flags to the command that starts this PC's ranks


def _task(cfg: Config, command: list[str], least: int, digest: str = "") -> Task:
    return Task(
        command, least, cfg.trusted_network, cfg.pools_cards, lambda: bool(checkpoint.listed(cfg.folder)), digest
    )


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _keep(path: Path, record: dict[str, Any]) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with private.new_files():
            storage.write_text(path, json.dumps(record))
    except OSError as error:
        raise UserError(
            f"cannot write in {path.parent} ({error.strerror}); check the path and its permissions"
        ) from None


def by_node_rank(own: Namespace, cfg: Config, flags: list[str], command: Command) -> int:
    """Each PC has its own number, flags and files, and nothing keeps a stranger out."""
    code = Code(own.master_addr or "", own.master_port or PORT, PUBLIC)
    launcher.set_role(own.node_rank, bool(own.least))
    task = _task(cfg, command(cfg, flags), own.least or own.nnodes)
    rendezvous = Rendezvous(code, own.node_rank, token(), own.nnodes, cfg.timeout)
    if own.node_rank:
        rendezvous.start(rendezvous.keep_calling(0))
        rendezvous.find_the_others()
    else:
        rendezvous.listen_as_pc_0(network.literal(code.address))
    return Agent(rendezvous, lambda: task).run()


def invite(own: Namespace, cfg: Config, flags: list[str], command: Command) -> int:
    """Be PC 0: show the code, and give the run to every PC that has it."""
    file, paths = cfg.folder / INVITATION, dict[str, Path]()
    repeated_command.note(cfg)
    state = newest_state(cfg.folder)
    replaces = state and cfg.overwrite and not repeated_command.began_the_run(cfg)  # another run gets another code
    kept = {} if replaces else checksums.read_record(file)
    kept = {"secret": secrets.token_hex(SECRET_BYTES), "numbers": {}, "address": None, "port": PORT} | kept
    kept.setdefault("is_older_than_its_code", bool(state and not replaces))
    kept |= {"address": own.master_addr or kept["address"], "port": own.master_port or kept["port"]}
    code = Code(kept["address"] or network.own_address(), kept["port"], bytes.fromhex(kept["secret"]))
    made = offer.make(cfg, checkpoint.Saved("", state) if state and not replaces else None, paths)
    made |= {"least": own.least, "most": own.nnodes, "max_restarts": own.max_restarts}
    made["is_older_than_its_code"] = kept["is_older_than_its_code"]
    launcher.set_role(0, bool(own.least), has_code=True)
    task = _task(cfg, command(cfg, flags), own.least or own.nnodes, _hash(made))

    def number_for(identity: str, taken: set[int]) -> int | None:
        """A PC that returns gets its old number, and a new one takes another's only if no other is free."""
        numbers: dict[str, int] = kept["numbers"]
        free = sorted(
            set(range(1, own.nnodes)) - taken, key=lambda pc: (pc != numbers.get(identity), pc in numbers.values(), pc)
        )
        if free and numbers.get(identity) != free[0]:
            kept["numbers"] = {name: pc for name, pc in numbers.items() if pc != free[0]} | {identity: free[0]}
            remember()
        return next(iter(free), None)

    def remember() -> None:
        if not cfg.dry_run:
            _keep(file, kept)

    async def send_a_file(request: dict[str, Any], stream: ssh.Stream) -> None:
        with open(paths[request["sha256"]], "rb") as source:
            while block := await asyncio.to_thread(source.read, ssh.CHUNK):
                stream[1].write(block)
                await stream[1].drain()

    rendezvous = Rendezvous(code, 0, "", own.nnodes, cfg.timeout)
    rendezvous.offer, rendezvous.number_for, rendezvous.services["file"] = made, number_for, send_a_file
    rendezvous.listen_as_pc_0(network.literal(kept["address"] or ""))
    remember()
    _show_the_invitation(cfg, code, made)
    return Agent(rendezvous, lambda: task).run()


def _show_the_invitation(cfg: Config, code: Code, made: dict[str, Any]) -> None:
    has_own_data = cfg.technique == "federated"
    others = "the other PC" if made["most"] == 2 else "each other PC"
    console.say(f"on {others}, run:  {training_command('--join', code.word(), *offer.to_type(made))}")
    sent = "no data will be sent" if has_own_data else "the data will be sent to it, as tokens"
    how = "not encrypted (--trusted-network)" if cfg.trusted_network else "encrypted"
    console.say(f"Whoever has this code can join, and {sent}. The traffic is {how}.")
    console.say(f"It must reach {code.address}, port {code.port}; --master-addr puts another address into the code.")


def join(code: Code, typed: dict[str, Any], flags: list[str], command: Command) -> int:
    """Get the run from PC 0. `flags` are those that were typed here, and `typed` has their values."""
    out = typed.get("out") or f"runs/joined-{code.name}"  # a name of PC 0's choosing could be another run's
    home = cache.place().absolute() / f"joined-{_hash([code.name, os.path.abspath(out)])[:16]}"
    kept: dict[str, Any] = {"identity": token()} | checksums.read_record(home / "run.json")
    cache.place().mkdir(0o700, parents=True, exist_ok=True)
    _keep(home / "run.json", kept)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(home / "lock", timeout=2))
        except Timeout:
            raise UserError("this PC has joined that run already; to join it twice, give another --out") from None
        rendezvous = Rendezvous(code, None, kept["identity"], 0, Config.timeout)
        rendezvous.tell(addresses=kept.get("addresses", {}))
        rendezvous.start(rendezvous.keep_calling(0))
        first = _first_offer(rendezvous, kept.get("offer"))
        rendezvous.pc, rendezvous.most = int(first["pc"]), int(first["most"])
        if not 0 < rendezvous.pc < rendezvous.most <= MOST_PCS:
            raise refusal(f"the number {rendezvous.pc} of {rendezvous.most} PCs")
        launcher.set_role(rendezvous.pc, bool(first["least"]), has_code=True, joined=home)
        console.row("PCs", f"this is PC {rendezvous.pc}")
        rendezvous.find_the_others()

        @lru_cache(1)
        def task_for(text: str) -> Task:
            given = json.loads(text)
            if any(given[name] != first[name] for name in ("pc", "least", "most")):
                raise UserError("PC 0 has come back with another --nnodes or number for this PC; run the command again")
            offer.check(given, typed)
            theirs = offer.words(given, typed, lambda digest: _fetched(rendezvous, digest))
            console.row("flags", console.command(*theirs))
            cfg = config.parse(words := [*theirs, f"--out={out}", *flags])
            rendezvous.timeout, restarts = cfg.timeout, f"--max-restarts={int(given['max_restarts'])}"
            digest = _hash({name: value for name, value in given.items() if name != "pc"})
            return _task(cfg, [*command(cfg, words), restarts], given["least"] or given["most"], digest)

        def task() -> Task:
            while True:
                try:
                    found = task_for(json.dumps(given := rendezvous.offer or first))
                    break
                except ConnectionAbortedError:
                    time.sleep(RETRY)
                    _first_offer(rendezvous, None)
            now = {"offer": given, "addresses": rendezvous.mine.addresses}
            if kept | now != kept:
                kept.update(now)
                _keep(home / "run.json", kept)
            return found

        return Agent(rendezvous, task).run()


def _first_offer(rendezvous: Rendezvous, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """Wait for PC 0. In a range, a PC that has been in the run can go on without it."""
    said, began = "", time.monotonic()
    while not (rendezvous.offer and 0 in rendezvous.links):
        if rendezvous.is_refused:
            raise UserError(f"{rendezvous.trouble}; give --join the code that PC 0 shows now")
        if earlier and earlier["least"] and time.monotonic() - began > SETTLE:
            return earlier
        if rendezvous.trouble not in ("", said):
            console.row("PCs", f"waiting for PC 0: {(said := rendezvous.trouble)}")
        time.sleep(LOOK)
    return rendezvous.offer


def _fetched(rendezvous: Rendezvous, digest: str) -> Iterator[bytes]:
    with suppress(*ssh.BROKEN, KeyError):
        connection = rendezvous.links[0].connection
        reader, _ = rendezvous.do(ssh.ask(connection, want="file", sha256=digest))
        while block := rendezvous.do(reader.read(4 * ssh.CHUNK)):
            yield block
        if not connection.is_closed():
            return
    raise ConnectionAbortedError
