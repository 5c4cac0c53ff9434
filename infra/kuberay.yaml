# A Ray cluster of GPU nodes, with a Prefect worker beside its head. Needs the KubeRay operator, and the secret `pfm`.
# See docs/deployment.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: pfm
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0", num-gpus: "0"}
    template:
      metadata:
        labels: {app: pfm}
      spec:
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 120
        containers:
          - name: ray-head
            image: &image pfm:latest  # where you pushed it
            env: &token
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: pfm, key: RAY_AUTH_TOKEN}}
            envFrom: &secrets
              - secretRef: {name: pfm}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts: &sockets
              - {name: ray-sockets, mountPath: /tmp/ray}
          # A run's driver has to be on a Ray node.
          - name: prefect-worker
            image: *image
            command: [prefect, worker, start, --pool, pfm, --type, process]
            env: *token
            envFrom: *secrets
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts: *sockets
        volumes:
          - {name: ray-sockets, emptyDir: {}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: {app: pfm}
        spec:
          automountServiceAccountToken: false
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              env: *token
              envFrom: *secrets
              resources:
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: 8}
---
# NCCL and gloo have no passwords, so only the cluster's own pods reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pfm
spec:
  podSelector:
    matchLabels: {app: pfm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: pfm}
