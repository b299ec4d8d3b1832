#!/bin/bash
# Install all that the software RDMA rig needs, on Debian 12 for x86_64. Safe to run again.
#
#   setup.sh            for the tests that CI runs
#   setup.sh --engine   also torch and transformers (several GB), for the slow test of two workers
#
# MORI's wheel needs Python 3.10: from PATH, pyenv or micromamba, or named in SOFTROCE_PYTHON.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
cache=${SOFTROCE_CACHE:-$HOME/.cache/kvferry/softroce}
packages=(qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers util-linux
    gcc binutils libibverbs-dev libpci3 libdrm-amdgpu1 libnuma1 libc-ares2)
sudo=()
[ "$(id -u)" = 0 ] || sudo=(sudo)

find_python() {
    local candidate
    for candidate in "${SOFTROCE_PYTHON:-python3.10}" \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.10*/bin/python "$cache/python/bin/python"; do
        "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
    command -v micromamba >/dev/null || { echo "$0: Python 3.10 was not found" >&2; return 1; }
    micromamba create -qy -p "$cache/python" -c conda-forge python=3.10 >&2
    echo "$cache/python/bin/python"
}

# make_env NAME PACKAGE...
make_env() {
    local dir=$cache/$1 python stamp
    shift
    stamp=$(cat "$here/mori-env.sh" "$here/verbs_faults.c" <(echo "$@") | sha256sum)
    [ "$(cat "$dir/built-from" 2>/dev/null)" != "$stamp" ] || return 0
    python=$(find_python)
    "$here/mori-env.sh" "$dir" "$python"
    "$dir/bin/pip" install -q --disable-pip-version-check "$@"
    echo "$stamp" >"$dir/built-from"
}

if ! dpkg -s "${packages[@]}" >/dev/null 2>&1 || ! [ -e "$cache/env/built-from" ]; then
    "${sudo[@]}" apt-get -qq update
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq install --no-install-recommends "${packages[@]}" >/dev/null
fi
"$here/run.sh" --build-only
host_memory=(msgspec pyzmq xxhash numpy pytest pytest-timeout)
make_env env "${host_memory[@]}"
if [ "${1:-}" = --engine ]; then
    make_env engine-env "${host_memory[@]}" torch transformers safetensors psutil prometheus-client \
        llguidance
fi
