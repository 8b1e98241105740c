#!/bin/bash
# cluster.sh up IMAGE_ARCHIVE
# cluster.sh restart containerd|kubelet
#
# A Kubernetes cluster of one node, for the emulated host alone: nothing here is undone. `up` leaves
# a cluster that is up as it is, so the test can run again on a host that is kept alive.
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../../scripts/common.sh"
state=/run/cluster
node_ip=10.77.0.1
export PATH=$cache/kubernetes/bin:$PATH KUBECONFIG=$state/kubeconfig

# Starts a daemon, and notes its command line for `restart`.
launch() {
    printf '%s\0' "$@" >"$state/$1.command"
    # Memory is plentiful here, and processor time is not.
    GOGC=500 setsid "$@" </dev/null >>"$state/$1.log" 2>&1 &
    echo $! >"$state/$1.pid"
}

is_alive() { grep -qs '^State:.[^Z]' "/proc/$(<"$state/$1.pid")/status"; }

# Repeats a command until it succeeds, for as long as the daemon $1 lives.
wait_on() {
    local give_up=$((SECONDS + 900))
    until "${@:2}" >/dev/null 2>&1; do
        if ! is_alive "$1" || ((SECONDS > give_up)); then
            fail "$1 did not come up: $(tail -n 20 "$state/$1.log")"
        fi
        sleep 3
    done
}

api() {
    curl -fsS --noproxy '*' --cacert $state/ca.crt --cert $state/admin.crt --key $state/admin.key \
        "https://$node_ip:6443$1"
}
api_shows() { [[ $(api "$1") == *"$2"* ]]; }

restart() {
    local command
    kill "$(<"$state/$1.pid")"
    while is_alive "$1"; do sleep 1; done
    mapfile -d '' command <"$state/$1.command"
    launch "${command[@]}"
    case $1 in
    containerd) wait_on containerd ctr version ;;
    kubelet) wait_on kubelet curl -f --noproxy '*' http://127.0.0.1:10248/healthz ;;
    esac
}

prepare_host() {
    modprobe -ad "$cache/distribution" loop overlay tun dummy veth bridge br_netfilter sch_ingress \
        cls_u32 act_mirred nf_conntrack_netlink nft_{chain_nat,ct,nat,masq,numgen} nft_{fib,reject}_ipv{4,6}
    hostname node
    ip link set lo up
    ip link add uplink up type dummy
    ip address add $node_ip/24 dev uplink
    # A Service's address needs a route before kube-proxy's rules can rewrite it.
    ip route add 10.79.0.0/24 dev uplink
    mount --make-rshared /
    # Snapshots and volumes cannot be on the root, which is an overlay. $TMPDIR is on ext4.
    for dir in /var/lib/{containerd,kubelet}; do
        mkdir -p "$dir"
        mount --bind "$(mktemp -d)" "$dir"
    done
    truncate -s 16M $state/volume
    losetup /dev/loop7 $state/volume
}

# Every daemon is the same administrator. Pods have their service accounts, under RBAC.
make_credentials() {
    local request=(openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1)
    "${request[@]}" -subj /CN=authority -keyout ca.key -out ca.crt
    "${request[@]}" -subj /CN=admin/O=system:masters -keyout admin.key -out admin.crt \
        -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE \
        -addext subjectAltName=IP:$node_ip,IP:10.79.0.1
    cat >kubeconfig <<END
apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: admin}}]
clusters: [{name: test, cluster: {server: "https://$node_ip:6443", certificate-authority: ca.crt}}]
users: [{name: admin, user: {client-certificate: admin.crt, client-key: admin.key}}]
END
}

start_api_server() {
    launch etcd --data-dir etcd
    # This etcd is too old to feed the watch cache.
    launch kube-apiserver --etcd-servers=http://127.0.0.1:2379 --watch-cache=false \
        --advertise-address=$node_ip --service-cluster-ip-range=10.79.0.0/24 --allow-privileged \
        --authorization-mode=RBAC --client-ca-file=ca.crt --enable-priority-and-fairness=false \
        --tls-{cert-file=admin.crt,private-key-file=admin.key} \
        --kubelet-{client-certificate=admin.crt,client-key=admin.key,preferred-address-types=InternalIP} \
        --service-account-{issuer=https://node,key-file=admin.crt,signing-key-file=admin.key} \
        --disable-admission-plugins=TaintNodesByCondition
}

start_containerd() {
    mkdir -p /etc/containerd cni
    cat >/etc/containerd/config.toml <<END
version = 2

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/tools:1"

[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
  conf_dir = "$state/cni"
END
    echo '{"cniVersion": "1.0.0", "name": "pods", "type": "bridge", "isDefaultGateway": true,
        "ipam": {"type": "host-local", "subnet": "10.78.0.0/24"}}' >cni/pods.conf
    launch containerd
}

# The pods' one image, and the sandbox's: BusyBox, inotifywait and nft.
import_tools() {
    local programs=(/usr/bin/inotifywait /usr/sbin/nft) digest
    mkdir -p tools/{bin,etc,tmp}
    cp "$(command -v busybox)" "${programs[@]}" tools/bin
    ldd "${programs[@]}" | grep -o '/[^ ]* ' | sort -u | xargs cp -L --parents -t tools
    chroot tools /bin/busybox --install -s /bin
    tar -cf layer.tar -C tools .
    read -r digest _ < <(sha256sum layer.tar)
    cat >image.json <<END
{"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": ["sha256:$digest"]},
 "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "1000000"]}}
END
    echo '[{"RepoTags": ["localhost/tools:1"], "Config": "image.json", "Layers": ["layer.tar"]}]' >manifest.json
    tar -cf tools.tar manifest.json image.json layer.tar
    wait_on containerd ctr --namespace k8s.io images import tools.tar
}

start_node() {
    local lone=(--kubeconfig=kubeconfig --leader-elect=false --secure-port=0)
    local controllers=daemonset,deployment,replicaset,job,endpointslice,persistentvolume-binder
    controllers+=,namespace,garbagecollector,serviceaccount,root-ca-cert-publisher
    launch kube-controller-manager "${lone[@]}" --controllers=$controllers --root-ca-file=ca.crt
    launch kube-scheduler "${lone[@]}"
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $state/ca.crt}}
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
nodeLeaseDurationSeconds: 1200
nodeStatusUpdateFrequency: 1m
resolvConf: ""
runtimeRequestTimeout: 10m
END
    launch kubelet --kubeconfig=kubeconfig --config=kubelet.yaml --node-ip=$node_ip
    wait_on kubelet api_shows /api/v1/nodes/node KubeletReady
    launch kube-proxy --kubeconfig=kubeconfig --proxy-mode=nftables --conntrack-max-per-core=0
    wait_on kube-proxy curl -fk --noproxy '*' --max-time 10 https://10.79.0.1/readyz
    wait_on kube-controller-manager api /api/v1/namespaces/default/serviceaccounts/default
}

up() {
    [[ ! -e ready ]] || return 0
    have kubelet || fail "Kubernetes is not in $cache/kubernetes; scripts/test --long fetches it"
    have inotifywait || fail "this needs inotifywait, of the package inotify-tools"
    have nft || fail "this needs nft, of the package nftables"
    prepare_host
    make_credentials
    start_containerd
    import_tools
    # Even an idle cluster takes much of the one processor, so this comes first.
    ctr --namespace k8s.io images import "$1"
    start_api_server
    wait_on kube-apiserver api /readyz
    start_node
    touch ready
}

grep -qs QEMU /sys/class/dmi/id/sys_vendor || fail "this is only for the emulated host"
mkdir -p $state
cd $state
"$@"
