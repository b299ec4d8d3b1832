#!/bin/bash
# Install the published amd-mori wheel so that it loads on Debian 12 without a GPU.
#
#   mori-env.sh DIR [PYTHON3.10] [MORI_VERSION]
#
# Afterwards DIR/python is a Python in which MORI's own RDMA backend moves CPU memory (inside
# run.sh). The wheel is not modified. The three ROCm libraries it loads are replaced by
# stand-ins that answer "no device", so nothing about GPU memory is tested this way.
# setup.sh installs the system packages that this needs, and calls it.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
dir=$(realpath -m "${1:?usage: $0 DIR [PYTHON3.10] [MORI_VERSION]}")
lib=$dir/lib/native
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT

"${2:-python3.10}" -m venv "$dir"
"$dir/bin/pip" install -q --disable-pip-version-check "amd-mori==${3:-1.2.4}"
mkdir -p "$lib" "$dir/stand-ins" "$tmp"/{lists/partial,none}
cd "$tmp"

# The wheel links gRPC 1.30 and protobuf 3.12, which Debian 11 has. Unpack them, privately.
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Codename: bookworm' | sed -n 1p)
echo "deb ${mirror:?run apt-get update first} bullseye main" >sources.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$tmp/sources.list" -o "Dir::Etc::SourceParts=$tmp/none"
    -o "Dir::State::Lists=$tmp/lists" -o "Dir::Cache=$tmp" -o Dir::State::status=/dev/null
    -o APT::Sandbox::User=root)
"${apt[@]}" update
"${apt[@]}" download libgrpc10 libgrpc++1 libprotobuf23 libabsl20200923 libssl1.1
for deb in *.deb; do dpkg-deb -x "$deb" debs; done
find debs -name 'lib*.so.*' -exec cp -P {} "$lib" \;

# stand_in SONAME NAME_PATTERN RESULT: define each matching import of the wheel to return RESULT.
stand_in() {
    find "$dir"/lib/python3*/site-packages/mori -name '*.so' -exec nm -Du {} + |
        awk -v pattern="$2" '$2 ~ pattern {sub("@", " ", $2); print $2}' | sort -u >symbols
    awk -v result="$3" '
        $1 == "hipGetErrorString" {print "const char *" $1 "() { return \"no GPU\"; }"; next}
        {print "long " $1 "() { return " result "; }"}' symbols >stub.c
    awk '{names[$2] = names[$2] $1 "; "} END {for (v in names) print v " { " names[v] "};"}' \
        symbols >stub.map
    gcc -shared -fPIC stub.c -Wl,--version-script=stub.map,-soname,"$1" -o "$lib/$1"
}
stand_in libamdhip64.so.7 '^_*hip.*@' 100       # hipErrorNoDevice
stand_in libhsa-runtime64.so.1 '^hsa_.*@' 4096  # HSA_STATUS_ERROR

# MORI exits unless ROCm SMI counts a GPU, even when only CPU memory is used.
{
    echo 'int rsmi_num_monitor_devices(unsigned *count) { *count = 1; return 0; }'
    printf 'int rsmi_%s() { return 0; }\n' init shut_down dev_pci_id_get status_string \
        is_P2P_accessible topo_get_link_type topo_get_link_weight
} >smi.c
gcc -shared -fPIC smi.c -o "$lib/librocm_smi64.so.1"

echo 'IBVERBS_1.1 { ibv_reg_mr; ibv_dereg_mr; ibv_modify_qp; };
    IBVERBS_1.8 { ibv_reg_mr_iova2; };' >faults.map
gcc -shared -fPIC -Wall "$here/verbs_faults.c" -o "$lib/libibverbs.so" \
    -Wl,--version-script=faults.map,--no-as-needed -l:libibverbs.so.1

# mori.io imports torch for one type annotation. A real torch, if installed, comes first.
echo 'class Tensor: ...' >"$dir/stand-ins/torch.py"
echo "$dir/stand-ins" >"$(echo "$dir"/lib/python3*/site-packages)/stand-ins.pth"

cat >"$dir/python" <<'WRAPPER'
#!/bin/bash
dir=$(dirname "$(realpath "$0")")
set -a
LD_LIBRARY_PATH=$dir/lib/native
# Emulation is slow: allow long handshakes, and keep queues small so that they are quick to make.
: "${MORI_IO_CP_TIMEOUT_MS:=60000}" "${MORI_IO_QP_MAX_SEND_WR:=512}" "${MORI_IO_QP_MAX_CQE:=2048}"
# Soft-RoCE reads MORI's default of 7 retries as "forever", which would hide a dead peer.
: "${MORI_IO_QP_RETRY_CNT:=3}" "${MORI_IO_QP_TIMEOUT:=18}"
exec "$dir/bin/python" "$@"
WRAPPER
chmod +x "$dir/python"
"$dir/python" -c 'import mori, mori.io; print("amd-mori", mori.__version__, "loads")'
