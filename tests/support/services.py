"""A real Slurm and a real SSH server, each with its own keys and on the loopback address alone."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from ds_train.distributed.launch import free_port
from tests.support.helpers import wait_until


def programs(packages, *names):
    found = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in names]
    if not all(found) or os.geteuid():
        pytest.skip(f"needs root, and Debian's {packages}")
    return found


@contextmanager
def running(*arguments, **options):
    with subprocess.Popen(list(map(str, arguments)), **options) as process:
        try:
            yield
        finally:
            process.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def ssh_server(folder):
    """Yields the options with which ssh reaches it, at 127.0.0.1 or 127.0.0.2."""
    server, keygen, _ = programs("openssh-server and pdsh", "sshd", "ssh-keygen", "pdsh")
    key, port = folder / "key", free_port()
    subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    (folder / "sshd.conf").write_text(
        f"ListenAddress 127.0.0.1:{port}\nListenAddress 127.0.0.2:{port}\nHostKey {key}\nPidFile none\n"
        f"AuthorizedKeysFile {key}.pub\nStrictModes no\nPasswordAuthentication no\n"
    )
    (folder / "known").write_text(f"* {key.with_suffix('.pub').read_text()}")
    with running(server, "-D", "-e", "-f", folder / "sshd.conf"):
        wait_until(lambda: is_listening(port))
        yield f"-F /dev/null -p {port} -i {key} -o UserKnownHostsFile={folder / 'known'} -o BatchMode=yes"


@contextmanager
def slurm_cluster():
    """One node with two CPUs. Yields the variables with which Slurm's commands reach it."""
    munged, controller, node = programs("slurmctld, slurmd and munge", "munged", "slurmctld", "slurmd")
    with ExitStack() as stack:
        folder, user = Path(stack.enter_context(tempfile.TemporaryDirectory())), getpass.getuser()
        (folder / "key").write_bytes(os.urandom(128))
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "SlurmdPort": free_port(),
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "SlurmUser": user,
            # A requeued job waits for its credential to expire.
            "AuthInfo": f"socket={folder / 'munge'},cred_expire=5",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool",
            "SlurmctldPidFile": folder / "controller.pid",
            "SlurmdPidFile": folder / "node.pid",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "sched_interval=2",
            "MailProg": shutil.which("true"),
            "NodeName": "n1 NodeAddr=127.0.0.1 CPUs=2",
            "PartitionName": "all Nodes=n1 Default=YES State=UP",
        }
        (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        places = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
        stack.enter_context(running(munged, "-F", "--force", f"--socket={folder / 'munge'}", *places))
        wait_until((folder / "munge").exists)
        stack.enter_context(running(controller, "-D", env=os.environ | variables))
        stack.enter_context(running(node, "-D", "-N", "n1", env=os.environ | variables))
        state = ["sinfo", "--noheader", "--format=%t"]
        wait_until(
            lambda: (
                subprocess.run(state, capture_output=True, env=os.environ | variables).stdout == b"idle\n"
            ),
            60,
        )
        yield variables
