"""The agent that each PC of a run has: it starts the PCs that are here as a team, and again when one comes or goes.

torchrun's own elastic agent meets at one PC, and so cannot outlive that one. Here the lowest number present names the
team, and every member runs launch.py for it. The ranks save as they end, and the next team goes on from the
furthest checkpoint on any of its PCs.
"""

import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from errors import LOST_CONTACT, RESUME, UserError
from joining.code import PUBLIC
from joining.rendezvous import LOOK, Rendezvous, Status, Team, token
from joining.tunnel import Tunnel
from system import console, launcher, network
from system.launcher import Mark
from system.network import LOOPBACK

SETTLE = 3.0  # seconds without a coming or going before a team starts that is not full
GRACE = 15  # seconds that our ranks get to notice that the team has broken up
MOST_FAILURES = 3  # in a row, of the same launchers
SOUND = 600  # seconds of training after which a crash no longer belongs to that row


@dataclass(frozen=True)
class Task:
    """What this PC runs for each team."""

    command: list[str]  # launch.py, without the team's own flags
    least: int  # PCs
    trusted_network: bool  # then torch's connections are direct
    pools_cards: bool  # so a model that is too large may fit once another PC is here
    has_checkpoint: Callable[[], bool]
    offer: str = ""  # the hash of PC 0's offer that it follows from


@dataclass
class Agent:
    rendezvous: Rendezvous
    task: Callable[[], Task]  # it changes if PC 0 comes back with other flags
    signals: list[int] = field(default_factory=list)
    child: "subprocess.Popen[bytes] | None" = None
    too_few: set[int] = field(default_factory=set)  # these PCs alone cannot go on
    proven: set[str] = field(default_factory=set)  # the launchers that have taken a step with us
    failures: Counter[frozenset[str]] = field(default_factory=Counter)

    @property
    def pc(self) -> int:
        return self.rendezvous.pc or 0

    def run(self) -> int:
        self.tunnel = Tunnel(self.rendezvous)
        launcher.on_stop_signals(self.leave)
        while not self.signals:
            task = self.task()
            with launcher.new_folder():
                if (team := self.wait_for_a_team(task)) and self.take_part(task, team):
                    return 0
        return 128 + self.signals[0]

    def leave(self, number: int, frame: object) -> None:
        if not self.child:
            raise SystemExit(128 + number)
        self.signals.append(number)
        launcher.mark(Mark.LEAVING)
        self.child.send_signal(number)

    def wait_for_a_team(self, task: Task) -> Team | None:
        """Returns None if the task has changed meanwhile."""
        rendezvous, said, began = self.rendezvous, "", time.monotonic()
        rendezvous.tell(turn=token(), team=None, offer=task.offer, has_checkpoint=task.has_checkpoint())
        while self.task() is task:
            here = rendezvous.here()
            if team := self.team_named_for_us(here):
                return team
            ready = {pc: each for pc, each in here.items() if pc == self.pc or self.can_lead(each)}
            if len(ready) == rendezvous.most or time.monotonic() - max(began, rendezvous.changed) > SETTLE:
                if (why := self.missing(task, here, ready)) and why != said:
                    console.row("PCs", said := why)
                if not why and self.pc == min(here) and not any(status.team for status in ready.values()):
                    with suppress(OSError, KeyError):  # we have just lost our address or a link
                        return self.name_a_team(task, ready)
            time.sleep(LOOK)
        return None

    def team_named_for_us(self, here: dict[int, Status]) -> Team | None:
        """A team counts only from its own leader, since the leader opens the team's port to the others."""
        team = here[sender := min(here)].team
        is_ours = team and team.turns.get(self.pc) == self.rendezvous.mine.turn
        return team if team and is_ours and team.members[0] == sender else None

    def can_lead(self, other: Status) -> bool:
        return other.leader == self.pc and (self.pc > 0 or other.offer == self.rendezvous.mine.offer)

    def missing(self, task: Task, here: dict[int, Status], ready: dict[int, Status]) -> str:
        if self.pc != (first := min(here)):
            unreached = here[first].leader
            return f"waiting for a link to PC {unreached}, which PC {first} can reach" * (unreached != first)
        if self.pc and (len(ready) < task.least or not any(status.has_checkpoint for status in ready.values())):
            return f"waiting for PC 0: {self.rendezvous.trouble or 'it is not ready'}"
        absent = listed(set(range(self.rendezvous.most)) - ready.keys())
        if len(ready) < task.least:
            return f"waiting for {absent}, since --nnodes asks for {task.least}"
        return f"waiting for {absent}, since {listed(ready)} cannot go on alone" if ready.keys() <= self.too_few else ""

    def name_a_team(self, task: Task, members: dict[int, Status]) -> Team:
        address = LOOPBACK
        if task.trusted_network and len(members) > 1:  # the one by which the others know us
            address = self.rendezvous.links[max(members)].connection.get_extra_info("sockname")[0]
        turns, launchers = {pc: each.turn for pc, each in members.items()}, [each.born for each in members.values()]
        return Team(address, network.free_port(address), turns, launchers)

    def take_part(self, task: Task, team: Team) -> bool:
        """Train with this team for as long as it lasts. True if this command is over."""
        members, folder = team.members, Path(os.environ[launcher.FOLDER])
        console.row("PCs", f"starting with {listed(members)}")
        address, port, os.environ[launcher.ADDRESS] = team.address, team.port, ""
        where: dict[str, object] = {"nnodes": len(members), "node-rank": members.index(self.pc)}
        if members[1:] and not task.trusted_network:
            address, os.environ[launcher.ADDRESS] = LOOPBACK, self.rendezvous.code.loopback(self.pc)
            port = self.rendezvous.do(self.tunnel.open(members[0], port, str(folder / launcher.TUNNEL)))
        self.rendezvous.tell(team=team)
        flags = [f"--{name}={value}" for name, value in (where | {"master-addr": address, "master-port": port}).items()]
        began = time.monotonic()
        # In a session of its own, or the terminal's Ctrl-C would reach it twice.
        self.child = child = subprocess.Popen([*task.command, *flags], start_new_session=True)
        self.watch(child, team)
        self.child = None
        self.rendezvous.do(self.tunnel.close())
        if not child.returncode and (launcher.marked(Mark.FINISHED) or not launcher.elastic()):
            return True
        launchers = frozenset(team.launchers)
        if launcher.marked(Mark.STEPPED):
            self.proven, self.too_few = self.proven | launchers, set()
            if not launcher.marked(Mark.CRASHED) or time.monotonic() - began > SOUND:
                self.failures.clear()
        cause = launcher.last_error(folder)
        if child.returncode and (not self.signals or launcher.marked(Mark.ERROR) or (cause and not launcher.elastic())):
            self.after_a_failure(task, cause or f"{LOST_CONTACT} (its PC has left); {RESUME}", members, launchers)
        return False

    def after_a_failure(self, task: Task, cause: str, members: list[int], launchers: frozenset[str]) -> None:
        """Raise the cause, unless another team may do better."""
        wants_more = launcher.marked(Mark.TOO_FEW) or (launcher.marked(Mark.TOO_LARGE) and task.pools_cards)
        if not launcher.elastic() and (self.signals or self.rendezvous.code.secret == PUBLIC):
            raise UserError(cause)  # PCs that have numbered themselves are all started again, as under torchrun
        if wants_more and len(members) < self.rendezvous.most:
            self.too_few = set(members)
        else:
            self.failures[launchers] += 1
            # A newcomer with other flags or data ends with the error, and must not take the run with it.
            not_ours = self.proven and launchers - self.proven and not self.signals
            if self.failures[launchers] >= MOST_FAILURES or (launcher.marked(Mark.ERROR) and not not_ours):
                raise UserError(cause)
        console.row("PCs", cause.split("; ")[0])

    def watch(self, child: "subprocess.Popen[bytes]", team: Team) -> None:
        turns, leader, broken_since = team.turns, team.members[0], None
        while child.poll() is None:
            here, now = self.rendezvous.here(), time.monotonic()
            new = [pc for pc in here.keys() - turns.keys() if pc < leader or self.can_lead(here[pc])]
            if new and launcher.elastic() and not launcher.marked(Mark.STOP):
                console.row("PCs", f"saving, to take in {listed(new)}")
                launcher.mark(Mark.STOP)
            needed = turns if self.pc == leader else [leader]
            if not broken_since and any(pc not in here or here[pc].turn != turns[pc] for pc in needed):
                broken_since = now
                launcher.mark(Mark.BROKEN_UP)
            if broken_since and now - broken_since > GRACE and not launcher.marked(Mark.SAVING):
                end(child.pid)
            time.sleep(LOOK)


def listed(pcs: Any) -> str:
    return ", ".join(f"PC {pc}" for pc in sorted(pcs))


def end(pid: int) -> None:
    """Kill a launcher and its ranks. A frozen rank would not notice that it is an orphan, and would hold its card."""
    with suppress(OSError):
        ranks = [
            int(rank) for path in Path(f"/proc/{pid}/task").glob("*/children") for rank in path.read_text().split()
        ]
        for process in (pid, *ranks):
            os.kill(process, signal.SIGKILL)
