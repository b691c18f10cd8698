"""The vLLM files as Compose and Kustomize read them. Their flags are those that tests give a real vLLM."""

import shutil
import subprocess

import kubernetes_validate
import yaml

from intarsia.settings import ENV_PREFIX, load_settings
from testbed.vllm_server import FLAGS
from tests.conftest import ROOT
from tests.deploy.test_compose_file import compose, unknown_settings  # noqa: F401
from tests.deploy.test_kubernetes_manifests import OLDEST_KUBERNETES, literals, pod


def engine_url(variables):
    assert not unknown_settings(variables)
    settings = load_settings(
        **{name: variables[ENV_PREFIX + name.upper()] for name in ("backend", "engine_url")}
    )
    assert settings.backend == "vllm"
    return settings.engine_url


def test_the_compose_worker_waits_for_a_private_vllm_of_its_model(compose):  # noqa: F811
    override = ("-f", "deploy/compose/vllm.yml")
    assert compose(*override)["vllm"]["command"][0] == load_settings().model
    services = compose(*override, INTARSIA_MODEL="a/b", INTARSIA_ENGINE_API_KEY="secret", VLLM_ARGS="-tp 4")
    vllm, worker = services["vllm"], services["worker"]
    assert vllm["command"] == ["a/b", "--port=8001", *FLAGS, "-tp", "4"] and "ports" not in vllm
    assert engine_url(worker["environment"]) == "http://vllm:8001"
    assert "http://127.0.0.1:8001/health" in vllm["healthcheck"]["test"][-1]
    assert vllm["environment"]["VLLM_API_KEY"] == worker["environment"]["INTARSIA_ENGINE_API_KEY"] == "secret"
    assert worker["depends_on"].keys() >= {"queue", "vllm"} and "INTARSIA_REDIS_URL" in worker["environment"]


def test_the_kubernetes_component_puts_vllm_in_each_workers_pod(conda_forge, tmp_path):
    folder = shutil.copytree(ROOT / "deploy" / "kubernetes", tmp_path / "copy")
    top = folder / "kustomization.yaml"
    top.write_text(top.read_text().replace("# - components/vllm", "- components/vllm"))
    result = subprocess.run([conda_forge("kustomize") / "kustomize", "build", folder], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout)}
    kubernetes_validate.validate(objects["Deployment", "intarsia-worker"], OLDEST_KUBERNETES, strict=True)

    spec = pod(objects, "worker")
    [vllm], [worker] = spec["initContainers"], spec["containers"]
    ranks = vllm["resources"]["limits"]["nvidia.com/gpu"]
    own = ["$(INTARSIA_MODEL)", "--host=127.0.0.1", "--port=8001", f"--tensor-parallel-size={ranks}"]
    assert vllm["args"] == [*own, *FLAGS] and vllm["restartPolicy"] == "Always"
    assert vllm["envFrom"] == worker["envFrom"][:1] and "INTARSIA_MODEL" in literals(objects)
    url = engine_url({each["name"]: each.get("value") for each in worker["env"]})
    assert all(
        f"{url}/health" in vllm[probe]["exec"]["command"][-1] for probe in ("startupProbe", "livenessProbe")
    )
    mounted = {mount["name"] for container in (vllm, worker) for mount in container["volumeMounts"]}
    assert mounted == {volume["name"] for volume in spec["volumes"]}
    assert "initContainers" not in pod(objects, "vision")
