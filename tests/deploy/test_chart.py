import base64
import json
import subprocess
from importlib.metadata import version
from ipaddress import ip_network

import kubernetes_validate
import pytest
import yaml

from banditd.cli import main
from banditd.config import Config
from banditd.server.run import SHUTDOWN_TIMEOUT_SECONDS
from tests.support.programs import ROOT, find_program

CHART = ROOT / "deploy/helm/banditd"
SECRETS = {
    "BANDITD_DATABASE_URL": "postgresql://banditd:p%40ss@db/banditd?sslmode=require",
    "BANDITD_ADMIN_KEY": 'a key: with "marks" and {{ braces }}',
    "BANDITD_READER_KEY": "the reader's key",
}
FULL_VALUES = {
    "secret": {"values": SECRETS},
    "settings": {
        "BANDITD_JOURNAL_CAP": 5_000_000,
        "BANDITD_TRUSTED_PROXIES": "10.0.0.0/8",
        "BANDITD_OIDC_ROLES": {"shop": "editor:checkout.*"},
    },
    "autoscaling": {"enabled": False},
    "replicas": 3,
    "caFile": {"configMap": "authorities", "key": "bundle.pem"},
    "ingress": {"enabled": True, "host": "bandit.example", "tlsSecret": "tls", "className": "nginx"},
    "monitoring": {"enabled": True, "dashboards": True, "labels": {"release": "prometheus"}},
}


def run_helm(*arguments, values):
    command = [find_program("helm", "kubernetes-helm"), *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render_chart(values, release="shop"):
    """Return the rendered manifests by kind.

    A second one of a kind is a hook, with the key `hook KIND`. The default variables have the key `defaults`.
    """
    result = run_helm("template", release, values=values)
    assert result.returncode == 0, result.stderr
    manifests = {}
    for manifest in filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader)):
        kind = "defaults" if manifest["metadata"]["name"].endswith("-env") else manifest["kind"]
        manifests[f"hook {kind}" if kind in manifests else kind] = manifest
    return manifests


def get_pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def get_container(workload):
    [container] = get_pod_spec(workload)["containers"]
    return container


def get_environment(workload):
    return {
        variable["name"]: variable.get("value") or variable["valueFrom"]["secretKeyRef"]
        for variable in get_container(workload)["env"]
    }


@pytest.fixture(scope="module")
def default_manifests():
    return render_chart({})


@pytest.fixture(scope="module")
def full_manifests():
    return render_chart(FULL_VALUES)


@pytest.mark.parametrize("values", [{}, FULL_VALUES], ids=["default", "everything"])
def test_chart_passes_lint(values):
    result = run_helm("lint", "--strict", values=values)
    assert result.returncode == 0, result.stdout


def test_manifests_match_kubernetes_schemas(default_manifests, full_manifests):
    assert default_manifests.keys() == {
        "Deployment",
        "Service",
        "defaults",
        "HorizontalPodAutoscaler",
        "PodDisruptionBudget",
        "Job",
    }
    for manifest in [default_manifests["HorizontalPodAutoscaler"], *full_manifests.values()]:
        if not manifest["apiVersion"].startswith("monitoring.coreos.com"):
            kubernetes_validate.validate(manifest, "1.34", strict=True)


def test_pods_run_valid_commands_of_this_version_without_privileges(default_manifests):
    for kind, command in (("Deployment", "serve"), ("Job", "migrate")):
        container = get_container(default_manifests[kind])
        assert container["image"] == f"banditd:{version('banditd')}"
        assert container["args"][0] == command
        main.get_command(None, command).make_context(command, container["args"][1:]).close()
        assert get_pod_spec(default_manifests[kind])["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}


def test_probes_need_no_key(default_manifests, embedded):
    container = get_container(default_manifests["Deployment"])
    paths = [container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")]
    assert paths == ["/healthz", "/healthz", "/readyz"]
    assert all(embedded.create_client(None).get(path).is_success for path in paths)


def test_grace_period_covers_drain_and_shutdown(default_manifests):
    deployment = default_manifests["Deployment"]
    _, drain_seconds = get_container(deployment)["lifecycle"]["preStop"]["exec"]["command"]
    assert (
        get_pod_spec(deployment)["terminationGracePeriodSeconds"]
        > int(drain_seconds) + SHUTDOWN_TIMEOUT_SECONDS
    )
    assert deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_service_and_disruption_budget_select_only_server_pods(default_manifests):
    def list_selected_kinds(selector):
        labels = {
            kind: default_manifests[kind]["spec"]["template"]["metadata"]["labels"]
            for kind in ("Deployment", "Job")
        }
        return [kind for kind in labels if selector.items() <= labels[kind].items()]

    assert list_selected_kinds(default_manifests["Service"]["spec"]["selector"]) == ["Deployment"]
    assert list_selected_kinds(
        default_manifests["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]
    ) == ["Deployment"]


def test_replica_count_is_set_by_either_autoscaler_or_deployment(default_manifests, full_manifests):
    assert "replicas" not in default_manifests["Deployment"]["spec"]
    assert default_manifests["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == "shop-banditd"
    assert full_manifests["Deployment"]["spec"]["replicas"] == 3
    assert "HorizontalPodAutoscaler" not in full_manifests


def test_existing_secret_is_required_by_server_and_migration():
    manifests = render_chart({"secret": {"name": "ours"}})
    for kind in ("Deployment", "Job"):
        assert get_environment(manifests[kind])["BANDITD_DATABASE_URL"] == {
            "name": "ours",
            "key": "BANDITD_DATABASE_URL",
        }
    assert "Secret" not in manifests


def test_secret_values_stay_in_secrets_and_reach_the_migration_hook(full_manifests):
    data = full_manifests["Secret"]["data"]
    assert {name: base64.b64decode(value).decode() for name, value in data.items()} == SECRETS
    assert "p%40ss" not in json.dumps(full_manifests)
    hook_secret, job = full_manifests["hook Secret"]["metadata"], full_manifests["Job"]
    assert get_environment(job)["BANDITD_DATABASE_URL"]["name"] == hook_secret["name"]
    assert hook_secret["annotations"]["helm.sh/hook"] == "pre-install,pre-upgrade"
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-install,pre-upgrade"
    assert int(hook_secret["annotations"]["helm.sh/hook-weight"]) < 0


def test_pods_restart_when_the_secret_changes(full_manifests):
    changed = render_chart(FULL_VALUES | {"secret": {"values": SECRETS | {"BANDITD_ADMIN_KEY": "another"}}})
    assert changed["Deployment"]["spec"]["template"] != full_manifests["Deployment"]["spec"]["template"]


def test_settings_keep_their_literal_values(full_manifests):
    environment = get_environment(full_manifests["Deployment"])
    assert (environment["BANDITD_JOURNAL_CAP"], environment["BANDITD_TRUSTED_PROXIES"]) == (
        "5000000",
        "10.0.0.0/8",
    )


def test_sso_roles_may_be_a_yaml_mapping(full_manifests):
    config = Config(oidc_roles=get_environment(full_manifests["Deployment"])["BANDITD_OIDC_ROLES"])
    assert [(group, grant.experiments) for group, grant in config.oidc_role_mapping] == [
        ("shop", ["checkout.*"])
    ]


def test_monitoring_uses_the_compose_alerts_and_dashboards(full_manifests):
    assert full_manifests["PrometheusRule"]["spec"] == yaml.safe_load(
        (ROOT / "deploy/prometheus/alerts.yml").read_text()
    )
    dashboards = {
        f"banditd-{path.name}": path.read_text() for path in ROOT.glob("deploy/grafana/dashboards/*")
    }
    assert full_manifests["ConfigMap"]["data"] == dashboards
    monitor, labels = (
        full_manifests["ServiceMonitor"]["spec"],
        full_manifests["Service"]["metadata"]["labels"],
    )
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert labels[monitor["jobLabel"]] == "banditd"


def test_names_are_valid_when_release_name_has_maximum_length():
    assert (
        max(len(manifest["metadata"]["name"]) for manifest in render_chart(FULL_VALUES, "x" * 53).values())
        <= 63
    )


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"replicaCount": 3}, "replicaCount"),
        ({"workers": 0}, "workers"),
        ({"secret": {"values": {"BANDITD_ADMIN_KEY": "alone"}}}, "needs BANDITD_DATABASE_URL"),
        ({"settings": {"BANDITD_REDIS_URL": "redis://:password@cache"}}, "belongs in the Secret"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"autoscaling": {"minReplicas": 9}}, "above autoscaling.maxReplicas"),
    ],
)
def test_invalid_values_produce_a_specific_error(values, expected_message):
    result = run_helm("template", values=values)
    assert result.returncode != 0
    assert expected_message in result.stderr


def test_private_proxies_are_trusted_unless_visitors_connect_directly(default_manifests):
    defaults = default_manifests["defaults"]
    networks = Config(trusted_proxies=defaults["data"]["BANDITD_TRUSTED_PROXIES"]).trusted_proxies.split(",")
    assert "10.0.0.0/8" in networks
    assert not any(ip_network(network).is_global for network in networks)
    # The Secret comes last, so it overrides the default.
    first_source, _ = get_container(default_manifests["Deployment"])["envFrom"]
    assert first_source == {"configMapRef": {"name": defaults["metadata"]["name"]}}

    exposed = render_chart({"service": {"type": "LoadBalancer"}})
    assert exposed["defaults"]["data"]["BANDITD_TRUSTED_PROXIES"] == ""
    assert exposed["Service"]["spec"]["externalTrafficPolicy"] == "Local"


@pytest.mark.parametrize("source", ["configMap", "secret"])
def test_ca_file_is_mounted_in_the_server_and_the_migration(source):
    manifests = render_chart({"caFile": {source: "authorities", "key": "bundle.pem"}})
    expected_source = {source: {"name": "authorities", "items": [{"key": "bundle.pem", "path": "ca.crt"}]}}
    for workload in (manifests["Deployment"], manifests["Job"]):
        assert {"name": "ca", "projected": {"sources": [expected_source]}} in get_pod_spec(workload)[
            "volumes"
        ]
        mount = {"name": "ca", "mountPath": "/etc/banditd/ca", "readOnly": True}
        assert mount in get_container(workload)["volumeMounts"]
