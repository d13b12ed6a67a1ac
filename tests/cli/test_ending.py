"""How a host's command ends, or starts afresh. A script stands in for the host."""

import subprocess
import sys

import pytest

# At its first start, the host raises the error that $ERROR names.
SCRIPT = """\
import os, pathlib, sys, types
from baton.cli._main import main
from baton.core import RestartNeeded

def run_head(settings, on_ready):
    print("key", *settings.api_key or ["none"])
    if not (mark := pathlib.Path("started")).exists():
        mark.touch()
        raise {"restart": RestartNeeded, "fault": ValueError}[os.environ["ERROR"]]("The cause.")

sys.modules["baton.launch.host"] = types.SimpleNamespace(run_head=run_head, check_host=None, prepare_host=None)
main()
"""
CONFIG = "api-key: k\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def done(error, *words):
        monkeypatch.setenv("ERROR", error)
        command = [sys.executable, "-c", SCRIPT, *words]
        return subprocess.run(command, input=CONFIG, capture_output=True, text=True, cwd=tmp_path)

    return done


def test_a_host_starts_afresh_with_its_config_file(run, tmp_path):
    (tmp_path / "baton.yaml").write_text(CONFIG)
    done = run("restart", "up", "--config", "baton.yaml", "--chat-template", "{{ messages }}" * 500)
    assert (done.returncode, done.stdout) == (0, "key k\nkey k\n")


@pytest.mark.parametrize("words", ["up --config", "head --config", "up --api-key k --chat-template"])
def test_a_host_that_has_read_a_pipe_exits_rather_than_start_afresh_without_its_contents(run, words):
    done = run("restart", *words.split(), "/dev/stdin")
    assert (done.returncode, done.stdout) == (1, "key k\n")
    assert "The cause. This host cannot start afresh, since /dev/stdin" in done.stderr


def test_a_fault_in_the_command_is_logged_with_its_traceback(run):
    done = run("fault", "up")
    assert done.returncode == 1
    assert "ERROR Baton has a fault\n    Traceback" in done.stderr
    assert "ValueError: The cause." in done.stderr
