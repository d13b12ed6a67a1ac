"""The chart leaves the nodes' replicas to an autoscaler."""

import pytest

from tests.helm.chart import Refused, render
from tests.helm.test_values import head_settings

SETTINGS = {"autoscale": "2:8", "latency-targets": "ttft:500,tpot:30"}
KEDA = {"kind": "keda", "prometheus": "http://prometheus:9090"}


@pytest.mark.parametrize("autoscaling", [KEDA, {"kind": "hpa"}, {"kind": "own"}], ids=lambda each: each["kind"])
def test_an_upgrade_cannot_undo_an_autoscaler_and_baton_only_reports(autoscaling, tmp_path):
    objects = render({"settings": SETTINGS, "autoscaling": autoscaling})
    fixed = {name for name, each in objects["StatefulSet"].items() if "replicas" in each["spec"]}
    assert fixed == {"baton-head", "baton-controller", "baton-etcd"}
    settings = head_settings(objects, tmp_path)
    settings.check_elasticity(0, may_grow=True)
    assert (settings.node_bounds, settings.is_planned, settings.follows_plan) == ((2, 8), True, False)
    cluster, kind = settings.cluster_name, autoscaling["kind"]
    assert ("ScaledObject" in objects, "HorizontalPodAutoscaler" in objects) == (kind == "keda", kind == "hpa")
    for role in "prefill", "decode":
        if scaled := objects.get("ScaledObject", {}).get(f"baton-{role}"):
            assert scaled["spec"]["scaleTargetRef"]["name"] == f"baton-{role}"
            assert (scaled["spec"]["minReplicaCount"], scaled["spec"]["maxReplicaCount"]) == (role == "decode", 8)
            query = scaled["spec"]["triggers"][0]["metadata"]["query"]
            assert query == f'max(baton_wanted_nodes{{cluster_name="{cluster}",role="{role}"}})'
        if scaler := objects.get("HorizontalPodAutoscaler", {}).get(f"baton-{role}"):
            labels = scaler["spec"]["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]
            assert (labels, scaler["spec"]["maxReplicas"]) == ({"cluster_name": cluster, "role": role}, 7)


@pytest.mark.parametrize(
    ("settings", "autoscaling", "cause"),
    [
        (SETTINGS, {}, "autoscaling.kind need each other"),
        ({}, {"kind": "hpa"}, "autoscaling.kind need each other"),
        (SETTINGS, {"kind": "keda"}, "autoscaling.prometheus"),
        ({"autoscale": "8:2"}, KEDA, "MAX must be at least MIN"),
        ({"autoscale": 8}, KEDA, "autoscale"),
        (SETTINGS | {"role-switching": True}, KEDA, "role-switching contradicts"),
        (SETTINGS | {"enable-metrics": False}, KEDA, "needs the metrics"),
        (SETTINGS | {"autoscaler": "baton"}, KEDA, "autoscaler cannot be set"),
    ],
)
def test_values_that_contradict_each_other_are_refused(settings, autoscaling, cause):
    with pytest.raises(Refused, match=cause):
        render({"settings": settings, "autoscaling": autoscaling})
