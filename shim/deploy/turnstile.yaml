# Installs Turnstile on a cluster's nodes. docs/pods.md says how to get the image to them.
apiVersion: v1
kind: Namespace
metadata:
  name: turnstile
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: turnstile
  namespace: turnstile
data:
  # Each node's /etc/turnstile/shim.toml. After a change, restart the DaemonSet.
  shim.toml: |
    version = 1
    kernel = "/opt/turnstile/kernel/vmlinux"
    runtime = "/opt/turnstile/bin/crun"
    counters = "reasons"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: turnstile-node
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [turnstile], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [turnstile-node], verbs: [get]}
  # `kubectl delete` takes this role away before the pods have cleaned up. They therefore copy the
  # rules above to a role that belongs to the namespace, and so goes after them.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles, clusterrolebindings]
    resourceNames: [turnstile-node-removal]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: turnstile-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: turnstile-node}
# An account that this file made would go too early as well.
subjects:
  - {kind: ServiceAccount, name: default, namespace: turnstile}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: turnstile-node
  namespace: turnstile
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: turnstile-node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: turnstile-node}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      priorityClassName: system-node-critical
      # The program looks at the processes of containerd and of the shims.
      hostPID: true
      # How long a removal waits for the node's Turnstile pods to end. A restart does not wait.
      terminationGracePeriodSeconds: 3600
      containers:
        - name: turnstile-node
          image: localhost/turnstile-node:0.1.0
          imagePullPolicy: IfNotPresent
          securityContext: {privileged: true}
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: 9464}
          # The port opens once the node can run pods.
          readinessProbe:
            tcpSocket: {port: metrics}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/turnstile}
            - {name: node, mountPath: /node, mountPropagation: HostToContainer}
      volumes:
        - name: config
          configMap: {name: turnstile}
        - name: node
          hostPath: {path: /}
---
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: turnstile
handler: turnstile
# The VM runs in the pod's cgroup. This is overhead-mib of shim.toml, and the monitor's own memory.
overhead:
  podFixed:
    memory: 192Mi
    cpu: 100m
scheduling:
  nodeSelector:
    turnstile: "true"
