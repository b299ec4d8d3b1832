#!/bin/bash
# Install Helm and a Kubernetes API server from conda-forge, for tests/deploy/helm. Safe to run again.
set -euo pipefail
tools=$HOME/.cache/kvferry/kubernetes

[ ! -x "$tools/bin/kube-apiserver" ] || exit 0
command -v micromamba >/dev/null || { echo "$0: needs micromamba" >&2; exit 1; }
micromamba create -qy -p "$tools" -c conda-forge \
    'kubernetes-helm=4' 'kubernetes-server=1.34' 'kubernetes-client=1.34' etcd
