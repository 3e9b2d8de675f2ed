"""Connect the supervisors of a job's nodes, so that they number their ranks and restart together.

Each has one connection to node 0, and sends it lines of JSON. They meet at the master's port, and node 0 then
leaves that port to rank 0. This needs no torch, which would take seconds to import.
"""

import json
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from data_tools.errors import UserError
from ds_train.distributed import signals
from ds_train.distributed.launch import NETWORK_REMEDY, numbers_text
from ds_train.distributed.local_ranks import REPORT_SECONDS
from ds_train.distributed.nodes import Nodes
from ds_train.distributed.outcome import Evidence, Outcome, overall

_POLL_SECONDS = 0.05
_CONNECT_SECONDS = 5.0
# A node that has not ended its ranks and answered after this long is lost.
_ANSWER_SECONDS = 60.0
_MAX_LINE_BYTES = 1 << 16

# Says whether the job restarts after an outcome, and what to tell the user.
Decide = Callable[[Outcome], tuple[bool, str]]


class _Peer:
    """The connection to another node's supervisor.

    Attributes:
        heard: The latest value of each key that it has sent.
        is_lost: Whether it has hung up, or is no supervisor.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unread = b""
        self.heard: dict[str, Any] = {}
        self.is_lost = False
        connection.setblocking(False)
        # This keeps firewalls from dropping an idle connection, and shows when a machine has vanished.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)

    def send(self, **message: Any) -> None:
        with suppress(OSError):  # `listen` notices.
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def listen(self) -> None:
        """Take in what has arrived, without waiting."""
        try:
            data = self._connection.recv(_MAX_LINE_BYTES)
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                self.heard.update(json.loads(line))
            self.is_lost |= not data or len(self._unread) > _MAX_LINE_BYTES
        except BlockingIOError:
            pass
        except (OSError, ValueError, TypeError):
            self.is_lost = True

    def close(self) -> None:
        self._connection.close()


class FirstNode:
    """Node 0's end of the link, where the decisions are made. A job on one machine has only this.

    Args:
        count: The number of ranks on this machine.
        seconds: How long to wait for the other nodes.

    Attributes:
        numbers: The global ranks on this machine.
        world: The number of ranks on all machines.
    """

    def __init__(self, nodes: Nodes, count: int, seconds: float) -> None:
        self._peers: dict[int, _Peer] = {}
        if nodes.count > 1:
            self._meet(nodes, seconds)
        self.numbers = range(count)
        self.world = count + sum(peer.heard["ranks"] for peer in self._peers.values())
        first = count
        for _, peer in sorted(self._peers.items()):
            peer.send(first=first, world=self.world)
            first += peer.heard["ranks"]

    def _meet(self, nodes: Nodes, seconds: float) -> None:
        """Accept connections until every node has said who it is."""
        strangers: list[_Peer] = []
        with _listener(nodes) as listener:
            for _ in _polling(seconds, can_stop=True):
                with suppress(BlockingIOError):
                    while True:
                        strangers.append(_Peer(listener.accept()[0]))
                strangers = [peer for peer in strangers if not self._place(peer, nodes)]
                for peer in self._peers.values():
                    peer.listen()
                self._peers = {node: peer for node, peer in self._peers.items() if not peer.is_lost}
                if len(self._peers) == nodes.count - 1:
                    return
        missing = [node for node in range(1, nodes.count) if node not in self._peers]
        problem = (
            f"{len(self._peers) + 1} of {nodes.count} nodes came to {nodes.address}:{nodes.port} in "
            f"{seconds:g} s. Missing: node {numbers_text(missing)}\nRemedy: {NETWORK_REMEDY}"
        )
        for peer in self._peers.values():
            peer.send(refusal=problem)
        raise UserError(problem)

    def _place(self, peer: _Peer, nodes: Nodes) -> bool:
        """Take a new connection for a node, or turn it away. Return False if it has yet to say who it is."""
        peer.listen()
        node = peer.heard.get("node")
        if node is None:
            return peer.is_lost
        if peer.heard.get("nodes") != nodes.count:
            peer.send(refusal=f"--nodes is {peer.heard.get('nodes')} here, but {nodes.count} on node 0")
        elif node in self._peers:
            peer.send(refusal=f"--node-rank is {node} both here and on {self._peers[node].heard['host']}")
        else:
            self._peers[node] = peer
        return True

    def grace_given(self) -> float | None:
        """Return None, or if the try has failed on another node, the seconds that ranks get to report."""
        outcome = overall([Outcome(), *self._outcomes().values()])
        return _grace(outcome) if outcome.is_failure else None

    def _outcomes(self) -> dict[int, Outcome]:
        """Return the outcome of each other node on which the try is over."""
        outcomes = {}
        for node, peer in self._peers.items():
            peer.listen()
            if peer.is_lost:
                outcomes[node] = _lost(f"node {node} ({peer.heard['host']})")
            elif "outcome" in peer.heard:
                outcomes[node] = Outcome(**peer.heard["outcome"])
        return outcomes

    def agree(self, own: Outcome, decide: Decide) -> tuple[Outcome, bool, str]:
        """End the try on every node. Return its outcome, whether to restart, and what to tell the user."""
        grace = _grace(overall([own, *self._outcomes().values()]))
        for peer in self._peers.values():
            peer.send(grace=grace)
        for _ in _polling(_ANSWER_SECONDS):
            outcomes = self._outcomes()
            if len(outcomes) == len(self._peers):
                break
        for node, peer in self._peers.items():
            outcomes.setdefault(node, _lost(f"node {node} ({peer.heard['host']})"))
            peer.heard.pop("outcome", None)
        outcome = overall([own, *outcomes.values()])
        restarts, message = decide(outcome)
        for peer in self._peers.values():
            peer.send(verdict=[asdict(outcome), restarts, message])
        return outcome, restarts, message


class OtherNode:
    """The end of the link on any node but the first. It has the same methods as `FirstNode`."""

    def __init__(self, nodes: Nodes, count: int, seconds: float) -> None:
        self._peer = self._meet(nodes, count, seconds)
        first = self._peer.heard["first"]
        self.numbers = range(first, first + count)
        self.world: int = self._peer.heard["world"]

    @staticmethod
    def _meet(nodes: Nodes, count: int, seconds: float) -> _Peer:
        """Keep calling node 0 until it answers that all nodes are there."""
        peer = None
        cause = "some other node has not come"
        for _ in _polling(seconds, can_stop=True):
            if peer is None:
                try:
                    peer = _Peer(socket.create_connection((nodes.address, nodes.port or 0), _CONNECT_SECONDS))
                except OSError as error:
                    cause = f"node 0 does not answer ({error})"
                    continue
                cause = "some other node has not come"
                peer.send(node=nodes.rank, nodes=nodes.count, ranks=count, host=socket.gethostname())
            peer.listen()
            if "refusal" in peer.heard:
                raise UserError(peer.heard["refusal"])
            if "world" in peer.heard:
                return peer
            if peer.is_lost:  # What answered may be the job before this one.
                peer.close()
                peer = None
                time.sleep(1)
        place = f"{nodes.address}:{nodes.port}"
        raise UserError(
            f"the nodes did not meet at {place} in {seconds:g} s: {cause}\nRemedy: {NETWORK_REMEDY}"
        )

    def grace_given(self) -> float | None:
        """Return None, or if the try is over on another node, the seconds that ranks get to report."""
        self._peer.listen()
        return REPORT_SECONDS if self._peer.is_lost else self._peer.heard.get("grace")

    def agree(self, own: Outcome, decide: Decide) -> tuple[Outcome, bool, str]:
        """Tell node 0 how the try ended here, and return what it decides."""
        peer = self._peer
        peer.send(outcome=asdict(own))
        # Rank 0 may be writing results for a long time after the others have ended well.
        for _ in _polling(float("inf") if not own.is_failure else 0):
            if self.grace_given() is not None:
                break
        for _ in _polling(2 * _ANSWER_SECONDS):
            peer.listen()
            if "verdict" in peer.heard:
                outcome, restarts, message = peer.heard.pop("verdict")
                peer.heard.pop("grace", None)
                return Outcome(**outcome), restarts, message
            if peer.is_lost:
                break
        lost = overall([own, _lost("node 0")])
        return lost, *decide(lost)


def _listener(nodes: Nodes) -> socket.socket:
    """Listen at the master's port, on every network."""
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    try:
        listener = socket.create_server(
            ("", nodes.port), family=family, backlog=nodes.count + 16, dualstack_ipv6=is_dual
        )
    except OSError as error:
        raise UserError(
            f"node 0 cannot listen on port {nodes.port}: {error}; name another in --master"
        ) from None
    listener.setblocking(False)
    return listener


def _polling(seconds: float, *, can_stop: bool = False) -> Iterator[None]:
    """Yield at once, and then again and again for so long. With `can_stop`, a stop signal ends the job."""
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        if can_stop and signals.received:
            print("stopped by a signal while waiting for the other nodes", file=sys.stderr)
            sys.exit(signals.STOPPED)
        signals.leave_if_interrupted_twice()
        time.sleep(_POLL_SECONDS)
        yield


def _lost(node: str) -> Outcome:
    return Outcome(signals.RANK_LOST, Evidence.NODE_LOST, f"error: {node} is lost")


def _grace(outcome: Outcome) -> float:
    """Return how long ranks get to end by themselves. An exit status or a report has already said all."""
    has_said_all = outcome.is_failure and outcome.evidence in (Evidence.EXIT_STATUS, Evidence.REPORT)
    return 0.0 if has_said_all else REPORT_SECONDS
