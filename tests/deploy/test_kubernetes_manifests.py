import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.keda import v1alpha1 as keda

from intarsia import AsyncClient
from intarsia.jobs.keys import ready_key
from intarsia.settings import load_settings
from tests.conftest import ROOT
from tests.deploy.test_compose_file import image_environment, unknown_settings

OLDEST_KUBERNETES = "1.30"


@pytest.fixture(scope="module", params=["cpu", "nvidia"])
def objects(request, conda_forge, tmp_path_factory):
    """By kind and name, as Kustomize builds them."""
    folder = shutil.copytree(ROOT / "deploy" / "kubernetes", tmp_path_factory.mktemp("k8s") / "copy")
    if request.param == "nvidia":
        top = folder / "kustomization.yaml"
        top.write_text(top.read_text().replace("# - components/nvidia", "- components/nvidia"))
    result = subprocess.run([conda_forge("kustomize") / "kustomize", "build", folder], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.count(b"nvidia.com/gpu: 1") == (2 if request.param == "nvidia" else 0)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout)}


def pod(objects, role):
    return objects["Deployment", f"intarsia-{role}"]["spec"]["template"]["spec"]


def literals(objects):
    name = pod(objects, "worker")["containers"][0]["envFrom"][0]["configMapRef"]["name"]
    return objects["ConfigMap", name]["data"]


def test_every_object_fits_its_schema(objects):
    for (kind, _), manifest in objects.items():
        if manifest["apiVersion"].startswith("keda.sh/"):
            # The models drop a field that they do not know, so nothing may be missing afterwards.
            parsed = getattr(keda, kind).model_validate(manifest)
            assert parsed.model_dump(mode="json", by_alias=True, exclude_unset=True) == manifest
        else:
            kubernetes_validate.validate(manifest, OLDEST_KUBERNETES, strict=True)
    misspelt = {**objects["Deployment", "intarsia-worker"], "specs": {}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, OLDEST_KUBERNETES, strict=True)


@pytest.mark.parametrize("role", ["worker", "vision", "gateway"])
def test_a_role_has_real_settings_probes_and_time_to_drain(objects, role):
    [container] = pod(objects, role)["containers"]
    variables = {**literals(objects), **{each["name"]: each.get("value", "") for each in container["env"]}}
    assert container["args"] == [role] and not unknown_settings(variables)
    for name in ("INTARSIA_REDIS_URL", "INTARSIA_CACHE_URL"):
        assert ("Service", re.search(r"@(.*):6379", variables[name])[1]) in objects
    assert "INTARSIA_HEALTH_FILE" in image_environment()
    for probe in ("startupProbe", "livenessProbe"):
        assert "$INTARSIA_HEALTH_FILE" in container[probe]["exec"]["command"][-1]
    pause = container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
    needed = pause + float(variables["INTARSIA_DRAIN_SECONDS"]) + load_settings().lease_seconds
    assert pod(objects, role)["terminationGracePeriodSeconds"] > needed


def test_each_service_selects_one_workload_and_each_mount_has_a_volume(objects):
    workloads = [each["spec"] for (kind, _), each in objects.items() if kind in ("Deployment", "StatefulSet")]
    for selector in (each["spec"]["selector"] for (kind, _), each in objects.items() if kind == "Service"):
        assert sum(selector.items() <= w["template"]["metadata"]["labels"].items() for w in workloads) == 1
    for workload in workloads:
        [container], volumes = (workload["template"]["spec"][key] for key in ("containers", "volumes"))
        claims = [claim["metadata"] for claim in workload.get("volumeClaimTemplates", [])]
        assert {m["name"] for m in container["volumeMounts"]} == {each["name"] for each in volumes + claims}
        assert all(("ConfigMap", v["configMap"]["name"]) in objects for v in volumes if "configMap" in v)


async def test_keda_counts_the_keys_that_jobs_fill(objects, redis_server):
    async with AsyncClient(redis_server.url, model=literals(objects)["INTARSIA_MODEL"]) as client:
        for priority in ("live", "batch", "live"):
            await client.submit("Hello", priority=priority)
    scaled = objects["ScaledObject", "intarsia-worker"]["spec"]
    assert ("Deployment", scaled["scaleTargetRef"]["name"]) in objects
    live, batch, *others, unfinished = (trigger["metadata"] for trigger in scaled["triggers"])
    streams = {ready_key(literals(objects)["INTARSIA_MODEL"], name) for name in ("live", "batch")}
    assert {trigger["stream"] for trigger in (live, batch, *others)} == streams
    with redis_server.client() as redis:
        assert (redis.xlen(live["stream"]), redis.xlen(batch["stream"])) == (2, 1)
        assert redis.zcard(unfinished["listName"]) == 2


def test_the_queue_syncs_before_it_replies(objects):
    [files] = (each["data"] for each in objects.values() if "queue.conf" in each.get("data", {}))
    assert {"appendonly yes", "appendfsync always"} <= set(files["queue.conf"].splitlines())
