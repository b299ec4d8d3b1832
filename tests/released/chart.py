"""Renders the chart, and picks out what its users rely on."""

import json
import re

from tests.deploy.helm.kubernetes import pod_templates, render

_OPERATOR_KINDS = ("PodMonitor", "ServiceMonitor", "ScrapeConfig", "PrometheusRule")


def manifests(values):
    kinds = [f"monitoring.coreos.com/{v}/{k}" for k in _OPERATOR_KINDS for v in ("v1", "v1alpha1")]
    return render(f"--api-versions={','.join(kinds)}", values=values)


def objects(rendered):
    """Gives each object's name, and the marked values that reach it."""
    return {
        f"{kind} {name}": dict.fromkeys(re.findall(r"\bmark-[\w-]+", json.dumps(manifest)), True)
        for (kind, name), manifest in rendered.items()
    }


def config_file(rendered):
    files = (manifest.get("data", {}).get("cluster.yaml") for manifest in rendered.values())
    return next(filter(None, files))


def pod_commands(rendered):
    """Gives the commands of containers, probes and hooks that run our code."""
    commands = {}
    for component, template in pod_templates(rendered.values()).items():
        container = template["spec"]["containers"][0]
        places = {
            "container": container,
            "readiness": container.get("readinessProbe", {}).get("exec", {}),
            "stop": container.get("lifecycle", {}).get("preStop", {}).get("exec", {}),
        }
        for place, holder in places.items():
            if re.search("python|kvferry", " ".join(holder.get("command", []))):
                commands[f"{component} {place}"] = holder["command"]
    return commands
