"""Turns containers of a Kubernetes manifest into OCI bundles, as a node's runtime would."""

import json
import re

import yaml

from support.base import ROOT

MANIFESTS = ROOT / "packaging" / "kubernetes"
NODE = "node-1"
PATH = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
SYSTEM_MOUNTS = [
    {"destination": "/proc", "type": "proc", "source": "proc"},
    {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
    {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
]
# The only call that Bobbin uses and that container runtimes' default profiles deny.
SECCOMP = {
    "defaultAction": "SCMP_ACT_ALLOW",
    "syscalls": [{"names": ["io_uring_setup"], "action": "SCMP_ACT_ERRNO"}],
}


def manifest(name, kind):
    documents = yaml.safe_load_all((MANIFESTS / name).read_text())
    return next(document for document in documents if document["kind"] == kind)


def environment(container):
    values = {}
    for entry in container.get("env", []):
        text = entry.get("value", NODE)  # The only field that is referred to is the node's name.
        values[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda match: values[match[1]], text)
    return values


def write_bundle(directory, root, cgroup, container, pod=None, env=None):
    """Volumes that are no hostPath become a tmpfs."""
    pod, context = pod or {}, container["securityContext"]
    host_paths = {v["name"]: v.get("hostPath", {}).get("path") for v in pod.get("volumes", [])}
    mounts = list(SYSTEM_MOUNTS)
    for mount in container.get("volumeMounts", []):
        source = host_paths[mount["name"]]
        mount_options = {
            "type": "bind",
            "options": ["bind", "ro" if mount.get("readOnly") else "rw"],
        }
        mount_options = mount_options if source else {"type": "tmpfs", "options": ["mode=777"]}
        mounts.append(
            {"destination": mount["mountPath"], "source": source or "tmpfs", **mount_options}
        )

    capabilities = [f"CAP_{name}" for name in context.get("capabilities", {}).get("add", [])]
    namespaces = ["mount", "ipc", "uts", "cgroup", *([] if pod.get("hostPID") else ["pid"])]
    variables = {**environment(container), **(env or {})}
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": str(root), "readonly": context.get("readOnlyRootFilesystem", False)},
        "mounts": mounts,
        "process": {
            "args": [*container["command"], *container.get("args", [])],
            "cwd": "/",
            "env": [PATH, *(f"{name}={value}" for name, value in variables.items())],
            "user": {"uid": context["runAsUser"], "gid": context["runAsGroup"]},
            "noNewPrivileges": not context.get("allowPrivilegeEscalation", True),
            "capabilities": dict.fromkeys(["bounding", "effective", "permitted"], capabilities),
        },
        "linux": {
            "cgroupsPath": cgroup,
            "namespaces": [{"type": name} for name in namespaces],
            "maskedPaths": ["/proc/kcore", "/sys/firmware"],
            "readonlyPaths": ["/proc/sys"],
            "seccomp": SECCOMP,
        },
    }
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    return directory
