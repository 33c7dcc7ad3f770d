"""What the images, the Compose file and the manifests must agree on, and no validator knows."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from bulkhead.cli import serve
from tests.released.facts import flag_facts

DOCKER = Path(__file__).parents[2] / "docker"
SPECS = {
    (each["kind"], each["metadata"]["name"]): each["spec"]
    for path in DOCKER.glob("kubernetes/*.yaml")
    for each in yaml.safe_load_all(path.read_text())
}
POD, GATEWAY_POD = (
    SPECS["Deployment", name]["template"]["spec"] for name in ("bulkhead", "bulkhead-gateway")
)
(CONTAINER,), (GATEWAY,) = POD["containers"], GATEWAY_POD["containers"]
GATEWAY_FLAGS = dict(flag.split("=") for flag in GATEWAY["args"])
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
ENDING_S = 10
"""What `serve` may take after the exit timeout."""


def instruction(image, name):
    return re.findall(rf"^{name} (.*)", (DOCKER / f"{image}.Dockerfile").read_text(), re.MULTILINE)[-1]


def served(image, arguments):
    """How `serve` reads the image's entry point followed by these arguments."""
    words = [*json.loads(instruction(image, "ENTRYPOINT")), *arguments]
    return serve._parse(words[words.index("serve") + 1 :])


@pytest.mark.parametrize("image", ["cpu", "gpu"])
def test_image_is_pinned_not_root_checked_and_restricted(image):
    assert re.search(r":\d+\.\d+", instruction(image, "FROM"))
    assert instruction(image, "USER") == "{runAsUser}:{runAsGroup}".format(**POD["securityContext"]) != "0:0"
    assert instruction(image, "HEALTHCHECK").endswith('CMD ["bulkhead", "probe"]')
    for arguments in (
        json.loads(instruction(image, "CMD")),
        CONTAINER["args"],
        SERVICES["bulkhead"]["command"],
    ):
        options = served(image, arguments)
        assert serve.restricts(options.host, options.restrict)


@pytest.mark.parametrize("recipe", ["gpu.Dockerfile", "install-cpu.sh"])
def test_image_installs_the_tested_versions_from_its_build_context(recipe):
    (path,) = re.findall(r"--constraint \S+?source/([\w./]+)", (DOCKER / recipe).read_text())
    assert (DOCKER.parent / path).is_file()
    assert f"!{path}" in (DOCKER.parent / ".dockerignore").read_text().split()


def test_pod_probes_the_model_that_it_serves():
    options = served("gpu", CONTAINER["args"])
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    assert ports == {name: getattr(options, f"{name}_port") for name in ("http", "grpc", "metrics")}
    for probe in ("startupProbe", "readinessProbe"):
        assert CONTAINER[probe]["httpGet"] == {"path": f"/v2/models/{options.name}/ready", "port": "http"}
    assert CONTAINER["livenessProbe"]["exec"]["command"] == [
        "bulkhead",
        "probe",
        options.name,
        "--allow-healing",
    ]


def test_gateways_reach_each_replica_through_a_headless_service():
    assert {f"{GATEWAY['command'][1]} {flag} VALUE" for flag in GATEWAY_FLAGS} <= set(flag_facts("gateway"))
    name, port = GATEWAY_FLAGS["--server"].split(":")
    service = SPECS["Service", name]
    # Such a service maps no port, so the gateway must name the container's own.
    assert service["clusterIP"] == "None" and int(port) == served("gpu", CONTAINER["args"]).grpc_port
    assert service["selector"] == SPECS["Deployment", "bulkhead"]["template"]["metadata"]["labels"]
    assert [each["containerPort"] for each in GATEWAY["ports"]] == [int(GATEWAY_FLAGS["--port"])]


@pytest.mark.parametrize("name", ["bulkhead", "bulkhead-gateway"])
def test_a_rollout_or_an_eviction_leaves_a_pod_serving(name):
    deployment, budget = SPECS["Deployment", name], SPECS["PodDisruptionBudget", name]
    labels = deployment["template"]["metadata"]["labels"]
    assert labels == budget["selector"]["matchLabels"] == SPECS["Service", name]["selector"]
    for limits in (budget, deployment["strategy"]["rollingUpdate"]):
        assert limits["maxUnavailable"] < deployment["replicas"]


def test_grace_periods_outlast_the_exit_timeout():
    def exit_timeout_s(arguments):
        return serve._read_flags(served("gpu", arguments).flags)[1]

    for pod, timeout_s in [
        (POD, exit_timeout_s(CONTAINER["args"])),
        (GATEWAY_POD, int(GATEWAY_FLAGS["--exit-timeout-s"])),
    ]:
        waited_s = int(pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
        assert pod["terminationGracePeriodSeconds"] >= waited_s + timeout_s + ENDING_S
    service = SERVICES["bulkhead"]
    assert (
        int(service["stop_grace_period"].removesuffix("s")) >= exit_timeout_s(service["command"]) + ENDING_S
    )


def test_compose_publishes_on_loopback_only():
    assert {port.split(":")[0] for service in SERVICES.values() for port in service["ports"]} == {"127.0.0.1"}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
@pytest.mark.parametrize(
    "arguments",
    [
        ("check", "config", DOCKER / "prometheus/prometheus.yml"),
        ("test", "rules", Path(__file__).with_name("alert_stories.yml")),
    ],
    ids=["configuration and rules", "each alert fires for its story alone"],
)
def test_promtool_passes(arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
