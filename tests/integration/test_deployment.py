"""The files that describe a cloud cluster, against Ray's, AWS's, Docker's and Kubernetes' own definitions."""

import inspect
import json
import re
import shutil
import subprocess
import zipfile

import botocore.session
import kubernetes_validate
import pytest
import yaml
from botocore.validate import validate_parameters
from dockerfile_parse import DockerfileParser
from ray._private.runtime_env.packaging import create_package
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.dashboard.utils import get_address_for_submission_client

from retlab.cluster.resources import NodeType, plan_training, with_autoscaler
from retlab.config.loading import load_recipe
from support import PROJECT

CLUSTER = yaml.safe_load((PROJECT / "cluster.yaml").read_text())
RAY_JOB = yaml.safe_load((PROJECT / "deploy/rayjob.yaml").read_text())
RAY_VERSION = re.search(r"\nray==(.*)", (PROJECT / "requirements.lock").read_text())[1]
CODE = ("jobs", "platform", "tune_spaces")
PRIVATE = [
    *("photos/10_left.jpeg", "photos/IM0001", "eye.JPG", "IM0002", "labels.xlsx", "labels.csv", "labels.json"),
    *("clinic/a/b/patients.yaml", "platform/eye.png", "jobs/labels.csv", "platform/retlab/data/IM0003", ".env"),
]


def allowed(role):
    statements = json.loads((PROJECT / f"deploy/iam-{role}.json").read_text())["Statement"]
    return {action: statement["Resource"] for statement in statements for action in statement["Action"]}


def test_an_upload_holds_all_the_code_and_no_photograph_or_table(tmp_path):
    project = tmp_path / "project"
    for part in CODE:
        shutil.copytree(PROJECT / part, project / part, ignore=shutil.ignore_patterns("__pycache__", "py.typed"))
    (project / "my_objective.py").write_text("")
    code = {str(path.relative_to(project)) for path in project.rglob("*") if path.is_file()}
    shutil.copy(PROJECT / ".rayignore", project)
    for name in PRIVATE:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("a patient's")
    create_package(str(project), tmp_path / "upload.zip", include_gitignore=True)
    assert {name for name in zipfile.ZipFile(tmp_path / "upload.zip").namelist() if name[-1] != "/"} == code


def test_ray_up_and_docker_take_only_code():
    sent = set(CLUSTER["file_mounts"].values()) - {"~/.config/retlab"}
    assert sent == {*CODE, "pyproject.toml", "requirements.lock", "README.md"}
    first, *rest = (line for line in (PROJECT / ".dockerignore").read_text().splitlines() if line[0] != "#")
    assert first == "*"
    in_image = {path for line in rest for path in PROJECT.glob(line.removeprefix("!"))}
    tracked = subprocess.run(["git", "ls-files", *sent], cwd=PROJECT, capture_output=True, text=True).stdout.split()
    assert {PROJECT / name for name in tracked if not name.endswith("py.typed")} <= in_image


def test_cluster_yaml_is_valid_for_ray_and_each_node_for_ec2(monkeypatch):
    monkeypatch.chdir(PROJECT)
    validate_config(prepare_config(CLUSTER))
    run_instances = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for name, node in CLUSTER["available_node_types"].items():
        validate_parameters(node["node_config"] | {"MinCount": 1, "MaxCount": 1}, run_instances)
        assert node["node_config"]["InstanceType"] in run_instances.members["InstanceType"].enum
        assert "nvidia-driver" in node["node_config"]["ImageId"]
        assert node["node_config"]["IamInstanceProfile"]["Name"] == f"retlab-{name.rpartition('_')[2]}"
    assert CLUSTER["docker"]["image"].startswith(f"rayproject/ray:{RAY_VERSION}-")
    assert "security_group" not in CLUSTER["provider"]
    assert "0.0.0.0" not in str(CLUSTER)


def test_all_nodes_share_one_zone_of_the_region():
    assert re.fullmatch(CLUSTER["provider"]["region"] + "[a-z]", CLUSTER["provider"]["availability_zone"])


def test_the_walkthroughs_first_job_goes_to_the_tunnel(monkeypatch):
    walkthrough = (PROJECT / "docs/cluster.md").read_text().partition("\nray up cluster.yaml")[2]
    for name, value in re.findall(r"^export (\w+)=(\S+)", walkthrough.partition("ray job submit")[0], re.MULTILINE):
        monkeypatch.setenv(name, value)
    assert get_address_for_submission_client(None) == "http://127.0.0.1:8265"


@pytest.mark.parametrize(("recipe", "gpus"), [("demo", 1), ("small", 4), ("base", 16)])
def test_from_its_head_alone_each_recipe_asks_for_gpus(recipe, gpus):
    assert plan_training(load_recipe(recipe).train, with_autoscaler([NodeType(4, 0)], CLUSTER)).gpus == gpus


def test_the_heads_policy_allows_each_call_of_rays_aws_provider():
    source = inspect.getsource(inspect.getmodule(AWSNodeProvider))
    calls = set(re.findall(r"(?:\bec2|\.client|_fail_fast)\.(\w+_\w+|instances)\b", source))
    only_with_stopped_nodes_or_cloudwatch = {"start_instances", "stop_instances", "describe_images"}
    renamed = {"create_instances": "run_instances", "instances": "describe_instances"}
    needed = {renamed.get(call, call) for call in calls - only_with_stopped_nodes_or_cloudwatch}
    head = allowed("head")
    assert {f"ec2:{call.title().replace('_', '')}" for call in needed} == {one for one in head if "ec2:" in one}
    assert head["iam:PassRole"].endswith(":role/retlab-worker")
    assert allowed("worker").items() <= head.items()


def test_the_dockerfile_and_the_ray_job_are_valid_and_agree():
    dockerfile = DockerfileParser(str(PROJECT / "deploy"))
    assert dockerfile.baseimage == CLUSTER["docker"]["image"]
    steps = {step["instruction"]: step["value"] for step in dockerfile.structure}
    assert steps.keys() <= {"COMMENT", "FROM", "COPY", "WORKDIR", "RUN", "ENV"}
    assert RAY_JOB["spec"]["entrypoint"].startswith(f"{steps['WORKDIR']}/jobs/pretrain.py")

    spec = RAY_JOB["spec"]["rayClusterSpec"]
    assert spec["rayVersion"] == RAY_VERSION
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"]
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
    as_ray_reads_it = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "a", "namespace": "b"}, "spec": spec}
    )
    settings = load_recipe("base", re.findall(r"--set (\S+)", RAY_JOB["spec"]["entrypoint"]))
    assert plan_training(settings.train, with_autoscaler([NodeType(0, 0)], as_ray_reads_it)).gpus == 8
