"""The commands, variables and probes that the chart renders, run as plain processes."""

import asyncio
import json
import os
import subprocess

import psutil
import pytest

from tests.client import until
from tests.helm.chart import CHART, program, render
from tests.helm.pods import Pods

pytestmark = pytest.mark.slow

ETCD = "baton-etcd-0", "baton-etcd-1", "baton-etcd-2"
HEAD, CONTROLLER, PREFILL, DECODE = (f"baton-{name}-0" for name in ("head", "controller", "prefill", "decode"))
SETTINGS = {"local-prefill": "never", "num-blocks": 64, "device": "cpu"}


@pytest.fixture(autouse=True)
def _can_make_namespaces():
    program("ip")
    if os.geteuid() or subprocess.run([program("unshare"), "--net", "--mount", "true"]).returncode:
        pytest.skip("only root can make the network and mount namespaces that the pods run in")


def complete(pods, name, key=None):
    body = json.dumps({"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True})
    header = f"Authorization: Bearer {key or pods.secret('baton-auth')['api-key']}"
    return pods.curl(f"http://{pods[name].ip}:8000/v1/completions", "-H", header, "-d", body)


def tokens_made(pods, name):
    reply = complete(pods, name)
    assert reply.returncode == 0, reply.stderr
    return json.loads(reply.stdout)["usage"]["completion_tokens"]


def test_the_default_pods_serve_with_tls_and_an_etcd_of_three_and_outlive_the_head(tiny_model, tmp_path):
    with Pods(render({"model": str(tiny_model), "settings": SETTINGS}), tmp_path) as pods:
        pods.start(*ETCD)
        head = pods[HEAD]
        trust = "--http1.1", "--cacert", head.path("/tls/ca.crt")
        identity = "--cert", head.path("/tls/tls.crt"), "--key", head.path("/tls/tls.key")
        for port in 2379, 2380:
            url = f"https://baton-etcd-0.baton-pods.default.svc:{port}/version"
            assert "etcdserver" in pods.curl(url, *trust, *identity).stdout
            assert pods.curl(url, *trust).returncode
        listening = subprocess.run([*pods.enter, program("ss"), "-Hltn"], capture_output=True, text=True).stdout
        assert {line.split()[3].rpartition(":")[2] for line in listening.splitlines()} == {"2379", "2380"}

        pods.start(HEAD, CONTROLLER, PREFILL, DECODE)
        for name in HEAD, CONTROLLER:
            assert pods[name].passes("startupProbe")
            assert pods[name].passes("livenessProbe")
            assert tokens_made(pods, name) == 8
            assert "401" in complete(pods, name, "wrong").stderr
        status = head.execute("baton", "admin", "--address", f"{HEAD}.baton-pods.default.svc:8001", "status", "--json")
        prefill, decode = json.loads(status.stdout)["nodes"]
        assert prefill["kv_bytes_sent"] == decode["kv_bytes_received"] > 0
        assert decode["address"].startswith(f"{pods[DECODE].ip}:")

        assert head.stop() == 0
        pods[ETCD[0]].stop()
        assert tokens_made(pods, CONTROLLER) == 8

        # With the head still away, the only decode pod is replaced.
        assert pods[DECODE].stop() == 0
        assert "503" in pods.curl(f"http://{pods[CONTROLLER].ip}:8000/health").stderr
        assert pods[CONTROLLER].passes("readinessProbe")
        pods.start(DECODE)
        assert tokens_made(pods, CONTROLLER) == 8

        pods.start(ETCD[0], HEAD)
        assert tokens_made(pods, HEAD) == 8
        assert "afresh" not in pods[DECODE].output

        for name in PREFILL, DECODE, CONTROLLER, HEAD:
            assert pods[name].stop() == 0
            assert not pods[name].passes("readinessProbe")
        for secret in pods.secret("baton-auth").values():
            assert not [name for name, pod in pods.items() if secret in pod.output]


def test_without_tls_the_head_and_one_node_serve_on_a_private_etcd(tiny_model, tmp_path):
    least = {"controller": {"replicas": 1}, "prefill": {"replicas": 0}, "etcd": {"enabled": False}}
    values = least | {"model": str(tiny_model), "settings": SETTINGS, "tls": {"enabled": False}}
    with Pods(render(values), tmp_path) as pods:
        assert set(pods) == {HEAD, DECODE}
        pods.start(*pods)
        assert tokens_made(pods, HEAD) == 8
        assert [pod.stop() for pod in pods.values()] == [0, 0]


@pytest.mark.soak
async def test_a_pod_that_loses_its_ray_is_not_ready_until_it_has_started_afresh_by_itself(tiny_model, tmp_path):
    least = {"controller": {"replicas": 1}, "prefill": {"replicas": 0}, "etcd": {"enabled": False}}
    with Pods(
        render(least | {"model": str(tiny_model), "settings": SETTINGS, "tls": {"enabled": False}}), tmp_path
    ) as pods:
        pods.start(*pods)
        next(each for each in psutil.Process(pods[DECODE].process.pid).children() if each.name() == "raylet").kill()
        await until(lambda: not pods[DECODE].passes("readinessProbe"))
        await until(lambda: pods[DECODE].passes("readinessProbe"))
        assert (tokens_made(pods, HEAD), pods[DECODE].stop()) == (8, 0)


@pytest.mark.soak
async def test_with_one_decode_pod_a_setting_and_a_version_roll_and_no_request_or_pod_fails(tiny_model, tmp_path):
    """The Service sends each request to a controller that is ready. Metadata on the path stands in for a version."""
    variables = [{"name": "PYTHONPATH", "value": f"/tmp/newer:{CHART.parents[1]}"}]
    values = {"model": str(tiny_model), "settings": SETTINGS, "prefill": {"replicas": 0}, "env": variables}

    def upgrade():
        for pod in pods.values():
            (metadata := tmp_path / pod.name / "tmp/newer/baton_serve-9.0.dist-info").mkdir(parents=True)
            (metadata / "METADATA").write_text("Name: baton-serve\nVersion: 9.0\n")

    def change_setting():
        with open(pods[HEAD].path("/config/settings.yaml"), "a") as config:
            config.write("\nblock-size: 32\n")

    with Pods(render(values), tmp_path) as pods:
        pods.start(*ETCD)
        pods.start(HEAD, CONTROLLER, DECODE)
        for starts, change in enumerate((change_setting, upgrade), 2):
            assert pods[HEAD].stop() == 0
            change()
            pods[HEAD].start()
            for _ in range(150):
                if pods[DECODE].output.count("This host is ready") == starts:
                    break
                ready = [name for name in (HEAD, CONTROLLER) if pods[name].passes("readinessProbe")]
                assert tokens_made(pods, ready[0]) == 8
                await asyncio.sleep(1)
            assert [tokens_made(pods, name) for name in (HEAD, CONTROLLER)] == [8, 8]
            assert [pods[name].output.count("starts afresh") for name in (CONTROLLER, DECODE)] == [starts - 1] * 2
        key = f"Authorization: Bearer {pods.secret('baton-auth')['api-key']}"
        assert "9.0" in pods.curl(f"http://{pods[CONTROLLER].ip}:8000/version", "-H", key).stdout
        assert [name for name, pod in pods.items() if pod.process.poll() is not None] == []
