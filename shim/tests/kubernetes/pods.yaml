# The test's workloads. The test puts the runtime class in place of each RUNTIME_CLASS.
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, labels: {part: web}}
data: {colour: red, greeting: hello}
---
apiVersion: v1
kind: Service
metadata: {name: web, labels: {part: web}}
spec:
  clusterIP: 10.79.0.80
  selector: {part: web}
  ports: [{port: 80, targetPort: 8080}]
---
# Only the sidecar has a limit, far below what the server requests.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, labels: {part: web}}
spec:
  selector: {matchLabels: {part: web}}
  template:
    metadata: {labels: {part: web}}
    spec:
      runtimeClassName: RUNTIME_CLASS
      terminationGracePeriodSeconds: 1
      securityContext: {fsGroup: 2000}
      initContainers:
        - name: init
          image: localhost/tools:1
          command: [sh, -c, "mkdir /disk/site; echo from-init > /disk/site/index.html"]
          volumeMounts: [{name: disk, mountPath: /disk}]
        - name: sidecar
          image: localhost/tools:1
          restartPolicy: Always
          command:
            - sh
            - -c
            - |
              echo from-sidecar > /memory/index.html
              httpd -p 127.0.0.1:8081 -h /memory
              exec inotifywait --monitor /settings
          securityContext: {runAsUser: 1000, runAsGroup: 1000}
          resources: {limits: {memory: 32Mi}}
          volumeMounts:
            - {name: disk, mountPath: /disk}
            - {name: memory, mountPath: /memory}
            - {name: settings, mountPath: /settings}
      containers:
        - name: server
          image: localhost/tools:1
          command: [sh, -c, 'httpd -p 8080 -h /site; while read -r line; do echo "heard $line"; done']
          stdin: true
          resources: {requests: {memory: 400Mi}}
          readinessProbe: {httpGet: {port: 8080}, timeoutSeconds: 120, periodSeconds: 20}
          volumeMounts:
            - {name: disk, mountPath: /site, subPath: site}
            - {name: memory, mountPath: /memory}
            - {name: settings, mountPath: /etc/greeting, subPath: greeting}
      volumes:
        - {name: disk, emptyDir: {}}
        - {name: memory, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        - {name: settings, configMap: {name: settings}}
---
# The request is above the size of a VM whose pod asks for nothing.
apiVersion: batch/v1
kind: Job
metadata: {name: job, labels: {part: job}}
spec:
  backoffLimit: 0
  template:
    metadata: {labels: {part: job}}
    spec:
      runtimeClassName: RUNTIME_CLASS
      restartPolicy: Never
      initContainers:
        - {name: first, image: "localhost/tools:1", command: [echo, done]}
      containers:
        - name: fill
          image: localhost/tools:1
          command: [sh, -c, "dd if=/dev/zero of=/dev/null bs=560M count=1 iflag=fullblock || true"]
          resources: {requests: {memory: 640Mi}}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: loop, labels: {part: limited}}
spec:
  capacity: {storage: 16Mi}
  accessModes: [ReadWriteOnce]
  volumeMode: Block
  local: {path: /dev/loop7}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: loop, labels: {part: limited}}
spec:
  accessModes: [ReadWriteOnce]
  volumeMode: Block
  volumeName: loop
  resources: {requests: {storage: 16Mi}}
---
# Every container has limits, and one that fails leaves the others running.
apiVersion: v1
kind: Pod
metadata: {name: limited, labels: {part: limited}}
spec:
  runtimeClassName: RUNTIME_CLASS
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: privileged
      image: localhost/tools:1
      securityContext: {privileged: true}
      resources: {requests: {cpu: 10m, memory: 64Mi}, limits: {cpu: 500m, memory: 64Mi}}
    - name: greedy
      image: localhost/tools:1
      command: [dd, if=/dev/zero, of=/dev/null, bs=200M, count=1]
      resources: {requests: {cpu: 10m}, limits: {cpu: 250m, memory: 64Mi}}
    - name: block
      image: localhost/tools:1
      command:
        - sh
        - -ec
        - |
          test -b /dev/volume
          echo from-pod | dd of=/dev/volume conv=fsync 2> /dev/null
          blockdev --getsize64 /dev/volume
      resources: {requests: {cpu: 10m}, limits: {cpu: 250m, memory: 32Mi}}
      volumeDevices: [{name: volume, devicePath: /dev/volume}]
  volumes:
    - {name: volume, persistentVolumeClaim: {claimName: loop}}
