#!/bin/bash
# Install Helm, and Kubernetes's API server and scheduler, from conda-forge. Safe to run again.
set -euo pipefail
tools=$HOME/.cache/kvferry/kubernetes

[ ! -x "$tools/bin/kube-apiserver" ] || exit 0
command -v micromamba >/dev/null || { echo "$0: needs micromamba" >&2; exit 1; }
micromamba create -qy -p "$tools" -c conda-forge \
    'kubernetes-helm=4' 'kubernetes-server=1.34' 'kubernetes-client=1.34' etcd
