"""The log's two formats, in a process of their own and in a real cluster."""

import json
import re
import subprocess
import sys

import pytest

from baton.cluster import Network
from tests.rig import prompt
from tests.up import Command, Up

FORGERY = 'a"\n2030-01-01T00:00:00.000Z INFO Request b: stop\r\x1b[2K\u2028{"message": "c"}'
TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"
SCRIPT = f"""\
import logging, sys
from baton.launch.logs import choose_log_format, read_entry, relay, start_command_log
from baton.launch.output import finish_output
start_command_log()
log = logging.getLogger("baton")
log.setLevel(logging.INFO)
log.info("early")
choose_log_format(sys.argv[1])
log.warning("%s", {FORGERY!r}, extra={{"fields": {{"route": {FORGERY!r}, "count": 0, "cause": None}}}})
logging.getLogger("library").error("fault", exc_info=ValueError("why"))
relay(read_entry('{{"time": "then", "level": "ERROR", "message": "theirs"}}'), member="decode-0", pid=7)
relay(read_entry("[1]"), host="far")
print("\\nBaton is ready\\n")
if sys.argv[1] == "json":
    print("10%\\r50%", end="", file=sys.stderr)
    print("\\r100%", file=sys.stderr)
finish_output()
"""


def test_a_members_log_leaves_out_grpcs_traceback_for_a_client_that_hung_up_as_its_call_ended():
    script = """\
import logging, sys
from baton.launch.logs import start_member_log
start_member_log(sys.stdout)
for operation in "SendStatusFromServerOperation", "SendMessageOperation":
    logging.getLogger("grpc").error(operation, exc_info=RuntimeError(f'Failed "execute_batch": (<{operation}>,)'))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert [json.loads(line)["message"].split()[0] for line in printed.splitlines()] == ["SendMessageOperation"]


def run(log_format):
    return subprocess.run([sys.executable, "-c", SCRIPT, log_format], capture_output=True, text=True, check=True)


def test_each_entry_of_text_starts_with_its_time_and_level_and_no_message_can_forge_one():
    done = run("text")
    starts = [re.sub(TIME, "T", line) for line in done.stderr.splitlines() if not line.startswith("    ")]
    assert starts == [
        "T INFO early",
        'T WARNING a"',
        "T ERROR fault",
        "then ERROR (decode-0 pid=7) theirs",
        "T WARNING [far] [1]",
    ]
    assert f" route={json.dumps(FORGERY)} count=0\n" in done.stderr
    assert "\x1b" not in done.stderr
    assert done.stdout == "\nBaton is ready\n\n"


def test_under_json_each_line_is_one_object_whether_it_was_logged_relayed_or_printed():
    done = run("json")
    entries = list(map(json.loads, (done.stderr + done.stdout).splitlines()))
    assert [(entry["level"], entry["message"]) for entry in entries] == [
        ("INFO", "early"),
        ("WARNING", FORGERY),
        ("ERROR", "fault\nValueError: why"),
        ("ERROR", "theirs"),
        ("WARNING", "[1]"),
        ("WARNING", "100%"),
        ("INFO", "Baton is ready"),
    ]
    assert (entries[1]["route"], entries[3]["member"], entries[4]["host"]) == (FORGERY, "decode-0", "far")
    assert "Baton is ready" in done.stdout


@pytest.mark.slow
async def test_a_head_and_the_host_that_joins_it_log_only_json_from_start_to_stop(tiny_model, tmp_path):
    (config := tmp_path / "config.yaml").write_text("log-format: json")
    flags = "--config", config, "--node-address=127.0.0.1", "--prefill=0", "--decode=0", "--num-blocks=64"
    variables = {"BATON_CLUSTER_TOKEN": "sesame"}
    with Up(tiny_model, *flags, verb="head", ready="is ready", variables=variables | {"BATON_XYZ": "1"}) as head:
        head.network = Network(token="sesame")
        with Command("join", head.admin_address, "--decode=1", ready="is ready", variables=variables) as joined:
            await head.tokens(prompt(20), 3)
            await head.call("POST", "/forged%0A%7B%7D")
            await head.admin("Scale", decode=1)
            head.wait_for('"scale"')
    entries = list(map(json.loads, (head.output + joined.output).splitlines()))
    assert all(re.fullmatch(TIME, entry["time"]) and entry["level"] for entry in entries)
    served, refused, scaled = (entry for entry in entries if "route" in entry or "action" in entry)
    assert (served["member"], served["decode_node"], served["output_tokens"]) == ("controller-0", "decode-0", 3)
    assert (refused["route"], scaled["decode"]) == ("/forged\n{}", 1)
    assert "BATON_XYZ" in entries[0]["message"]
