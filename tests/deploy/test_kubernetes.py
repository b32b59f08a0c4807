"""The manifest, against Kubernetes' schemas, the image and the server."""

import copy
import json
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from sgl_eagle.cli.serve import DRAIN_SECONDS
from sgl_eagle.launch.options import parse_options
from sgl_eagle.patching.source import find_source
from sgl_eagle.patching.tree import patched_tree
from support.large_models import write_configs
from support.servers import serve, sgl_eagle

ROOT = Path(__file__).parents[2]
MANIFEST = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
OBJECTS = {each["kind"]: each for each in MANIFEST}
TEMPLATE = OBJECTS["Deployment"]["spec"]["template"]
POD = TEMPLATE["spec"]
(CONTAINER,) = POD["containers"]
ENVIRONMENT = {each["name"]: each.get("value") or each["valueFrom"] for each in CONTAINER["env"]}
OPTIONS = parse_options(CONTAINER["args"][1:])
STARTUP, READINESS, LIVENESS = (
    CONTAINER[f"{name}Probe"] for name in ("startup", "readiness", "liveness")
)
VERSIONS = ("1.30", "1.37")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("kind", OBJECTS)
def test_the_manifest_fits_the_schema(kind, version):
    assert kubernetes_validate.validate(OBJECTS[kind], version, strict=True) == version


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [("failureTreshold", 3, "failureTreshold"), ("timeoutSeconds", "30s", "not of type")],
)
def test_a_misspelt_field_or_a_wrong_type_does_not(field, value, complaint):
    deployment = copy.deepcopy(OBJECTS["Deployment"])
    deployment["spec"]["template"]["spec"]["containers"][0]["livenessProbe"][field] = value
    with pytest.raises(kubernetes_validate.ValidationError) as caught:
        kubernetes_validate.validate(deployment, VERSIONS[-1], strict=True)
    assert complaint in caught.value.message


def test_the_names_that_a_schema_cannot_check_match():
    labels = TEMPLATE["metadata"]["labels"]
    service = OBJECTS["Service"]["spec"]
    assert OBJECTS["Deployment"]["spec"]["selector"]["matchLabels"] == service["selector"] == labels
    (port,) = CONTAINER["ports"]
    scraped = int(TEMPLATE["metadata"]["annotations"]["prometheus.io/port"])
    assert port["containerPort"] == scraped == OPTIONS.port
    probed = {probe["httpGet"]["port"] for probe in (STARTUP, READINESS, LIVENESS)}
    assert probed == {service["ports"][0]["targetPort"]} == {port["name"]}
    volumes = {volume["name"]: volume for volume in POD["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in CONTAINER["volumeMounts"]}
    claim = OBJECTS["PersistentVolumeClaim"]["metadata"]["name"]
    assert mounted["/cache"]["persistentVolumeClaim"]["claimName"] == claim
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert CONTAINER["resources"]["limits"]["nvidia.com/gpu"] == OPTIONS.tp_size == 8
    user = "USER {runAsUser}:{runAsGroup}\n".format(**POD["securityContext"])
    assert user in (ROOT / "Dockerfile").read_text()


def test_the_key_comes_from_a_secret_that_must_exist():
    assert not ENVIRONMENT["SGL_EAGLE_API_KEY"]["secretKeyRef"].get("optional")
    assert not any("key" in word.lower() for word in CONTAINER["args"])


def test_the_time_limits_nest():
    start = STARTUP["periodSeconds"] * STARTUP["failureThreshold"]
    assert 3600 < start < OBJECTS["Deployment"]["spec"]["progressDeadlineSeconds"]
    # After the drain, `Server` waits up to 30 s for the killed processes to go.
    assert POD["terminationGracePeriodSeconds"] >= DRAIN_SECONDS + 30

    sglang = patched_tree(find_source()) / "sglang/srt"
    assert '"SGLANG_HEALTH_CHECK_TIMEOUT"' in (sglang / "entrypoints/http_server.py").read_text()
    fields = (sglang / "arg_groups/fields/device.py").read_text()
    watchdog = int(re.search(r" watchdog_timeout:.*?\] = (\d+)", fields, re.DOTALL)[1])
    patience = int(ENVIRONMENT["SGLANG_HEALTH_CHECK_TIMEOUT"])
    assert patience < LIVENESS["timeoutSeconds"]
    assert patience * LIVENESS["failureThreshold"] > watchdog


@pytest.mark.full
@pytest.mark.parametrize("node", ["b200x8", "rtx-pro-6000x8"])
def test_the_arguments_pass_a_dry_run(tmp_path, node):
    """Folders with the same configs stand for the two repositories."""
    models = write_configs(tmp_path)
    local = {
        OPTIONS.model: models / "kimi",
        f"--drafter={OPTIONS.drafter}": f"--drafter={models / 'kimi-mla-drafter'}",
    }
    arguments = [local.get(word, word) for word in CONTAINER["args"]]
    offline = {"HF_HUB_OFFLINE": "1"}
    result = sgl_eagle(*arguments, "--dry-run", "--json", f"--hardware={node}", env=offline)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["profile"] == f"Kimi-K2.5 INT4 on {node}"
    assert {"--enable-metrics", "--host=0.0.0.0"} <= set(report["command"])


@pytest.mark.full
@pytest.mark.usefixtures("forked_servers")
def test_the_probes_pass_with_no_key_on_a_full_server_and_fail_in_a_drain(tmp_path, tiny_llama):
    flags = ["--drafter", tiny_llama[1], "--api-key=k", "--max-running-requests=1"]
    with serve(tmp_path, tiny_llama[0], *flags, "--enable-metrics") as server:

        def statuses():
            paths = (probe["httpGet"]["path"] for probe in (STARTUP, READINESS, LIVENESS))
            keyless = {"Authorization": None}
            return [server.http.get(server.url + p, headers=keyless).status_code for p in paths]

        server.http.headers["Authorization"] = "Bearer k"
        assert statuses() == [200, 200, 200]
        backlog = server.stream([[5, 6]] * 200, 200, ignore_eos=True)
        next(backlog)
        assert statuses() == [200, 200, 200]
        assert server.metric("sglang:num_queue_reqs") > 0
        server.process.terminate()
        server.wait_for("Draining requests")
        assert statuses() == [503, 503, 503]
        backlog.close()
        assert server.process.wait(POD["terminationGracePeriodSeconds"]) == 0
