"""The manifests, before a real API server, and then acted out as Docker containers.

No Pod starts here: `Node` below does the kubelet's part.
"""

import base64
import json
import re
import secrets
import shlex
import subprocess
from contextlib import ExitStack

import pytest
import yaml
from docker.types import Mount
from lab import FEDRANGE, PATIENCE, outcome, wait_for

import fedrange


@pytest.fixture(scope="module")
def kubectl(lab, tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    lab.run("openssl", "genrsa", "-out", folder / "key", "2048")
    server = [
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--cert-dir={folder}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        f"--service-account-key-file={folder}/key",
        f"--service-account-signing-key-file={folder}/key",
    ]
    client = [
        "kubectl",
        "--server=https://127.0.0.1:6443",
        f"--certificate-authority={folder}/apiserver.crt",
        f"--token={token}",
        f"--cache-dir={folder}/cache",
        "--warnings-as-errors",
    ]
    with (
        lab.start("etcd", "--data-dir", folder / "etcd", log=folder / "etcd.log"),
        lab.start(*server, log=folder / "server.log"),
    ):
        lab.wait_until_it_works(*client, "get", "--raw", "/readyz")
        yield lambda *arguments, **options: lab.run(*client, *arguments, **options)


def deploy(lab, kubectl, out, *keys):
    """Apply a new deployment of the demo. Return its namespace, and the steps that were shown."""
    settings = [word for key in keys for word in ("--set", key)]
    shown = lab.run(*FEDRANGE, "deploy", "kubernetes", "demo", "--out", out, *settings).stdout
    kubectl("apply", "--kustomize", out)
    return yaml.safe_load((out / "kustomization.yaml").read_text())["namespace"], shown


def test_a_large_fleet_is_admitted_and_a_bad_manifest_is_not(lab, kubectl, tmp_path):
    keys = ["devices.count=600", "devices.hosts=20", "deploy.gpu=true", "network.outside=2"]
    namespace, _ = deploy(lab, kubectl, tmp_path, *keys, "network.advertise=example.org:7443")
    kubectl("apply", "--kustomize", tmp_path)  # again, although Jobs and Secrets are immutable
    job = next(yaml.safe_load_all((tmp_path / "fleet.yaml").read_text()))
    job["metadata"] = {"name": "bad", "namespace": namespace}
    job["spec"]["template"]["spec"]["securityContext"]["runAsNonRoot"] = False
    refused = kubectl("apply", "--dry-run=server", "-f", "-", input=json.dumps(job), check=False)
    assert refused.returncode != 0
    assert 'violate PodSecurity "restricted' in refused.stderr


# Hosts share an indexed Job under the first, and have a Job and a volume each under the second.
@pytest.mark.parametrize("algorithm", ["ce-fedavg", "ternary"])
def test_the_manifests_complete_a_run(lab, kubectl, tmp_path, algorithm):
    local = fedrange.run("demo", {"algorithm.name": algorithm}, tmp_path / "local")
    assert local.expelled, "equal verdicts would say little"
    out = tmp_path / "deployment"
    namespace, shown = deploy(lab, kubectl, out, f"algorithm.name={algorithm}")
    for build in re.findall("docker build .*", shown):
        lab.run(*shlex.split(build), cwd=out)
    kinds = "jobs,deployments,services,secrets,configmaps,persistentvolumeclaims"
    stored = json.loads(kubectl("get", kinds, "--namespace", namespace, "-o", "json").stdout)
    objects = {(one["kind"], one["metadata"]["name"]): one for one in stored["items"]}

    with ExitStack() as stack:
        node = Node(lab, objects, tmp_path / "node", stack)
        node.start(objects["Deployment", "prometheus"]["spec"]["template"], "debian-prometheus")
        pods = [
            node.start(job["spec"]["template"], hostname=f"{name}-{index}", index=index)
            for (kind, name), job in objects.items()
            if kind == "Job"
            for index in range(job["spec"]["completions"])
        ]
        for pod in pods:
            assert pod.wait(timeout=PATIENCE)["StatusCode"] == 0, pod.logs().decode()
        assert wait_for(lambda: lab.values("max_over_time(up[1h])"), "Prometheus") == dict.fromkeys(
            ["aggregator", "detector", "host-0", "host-1", "attacker-0"], 1
        )
        assert lab.values("last_over_time(fedrange_completed[1h])") == {"aggregator": 1}

        reader = node.start(objects["Deployment", "results"]["spec"]["template"])
        archive = reader.exec_run(["tar", "-C", "/out", "-c", "."]).output
    subprocess.run(["tar", "-x", "--one-top-level=run"], input=archive, cwd=tmp_path, check=True)
    assert outcome(tmp_path / "run") == outcome(local.folder)
    assert (tmp_path / "run/scenario.toml").is_file()


class Node:
    """Runs Pod templates with their own commands, environment, users, mounts and Service names."""

    def __init__(self, lab, objects, folder, stack):
        self._client = lab.docker
        self._objects = objects
        self._folder = folder
        self._stack = stack
        self._network = self._client.networks.create("cluster")
        stack.callback(self._network.remove)

    def start(self, template, image=None, hostname="", index=None):
        spec, pod = template["spec"], self._folder / secrets.token_hex(4)
        volumes = {volume["name"]: self._volume(volume, pod) for volume in spec["volumes"]}
        for step in spec.get("initContainers", []):
            container = self._create(spec, step, volumes, index)
            container.start()
            assert container.wait(timeout=PATIENCE)["StatusCode"] == 0, container.logs().decode()
        (main,) = spec["containers"]
        names = [
            name if service["spec"]["clusterIP"] != "None" else f"{hostname}.{spec['subdomain']}"
            for (kind, name), service in self._objects.items()
            if kind == "Service"
            and service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
        ]
        ports = {"9090/tcp": ("127.0.0.1", 9090)} if "prometheus" in names else {}
        container = self._create(
            spec, main | {"image": image or main["image"]}, volumes, index, ports
        )
        self._network.connect(container, aliases=names)
        container.start()
        return container

    def _create(self, spec, container, volumes, index, ports=None):
        environment = {one["name"]: _value(one, index) for one in container.get("env", [])}
        user = spec["securityContext"]
        created = self._client.containers.create(
            container["image"],
            [
                re.sub(r"\$\((\w+)\)", lambda m: environment[m[1]], word)
                for word in container["args"]
            ],
            environment=environment,
            user=f"{user['runAsUser']}:{user['runAsGroup']}",
            read_only=container["securityContext"]["readOnlyRootFilesystem"],
            cap_drop=container["securityContext"]["capabilities"]["drop"],
            mem_limit=container["resources"]["limits"]["memory"].removesuffix("i"),
            ports=ports,
            mounts=[
                Mount(
                    mount["mountPath"],
                    str(volumes[mount["name"]] / mount.get("subPath", "")),
                    "bind",
                    read_only=mount.get("readOnly", False),
                )
                for mount in container["volumeMounts"]
            ],
        )
        self._stack.callback(created.remove, force=True)
        return created

    def _volume(self, volume, pod):
        folder, files = pod / volume["name"], {}
        if claim := volume.get("persistentVolumeClaim"):
            claimed = self._objects["PersistentVolumeClaim", claim["claimName"]]
            folder = self._folder / claimed["metadata"]["uid"]
        if config := volume.get("configMap"):
            data = self._objects["ConfigMap", config["name"]]["data"]
            files = {name: text.encode() for name, text in data.items()}
        for source in volume.get("projected", {}).get("sources", []):
            data = self._objects["Secret", source["secret"]["name"]]["data"]
            files |= {name: base64.b64decode(text) for name, text in data.items()}
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        for name, content in files.items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(0o444)
        return folder


def _value(variable, index):
    if "value" in variable:
        return variable["value"]
    fields = {"metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index)}
    return fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
