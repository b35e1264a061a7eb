# For checkpoints in a bucket, first:
#   kubectl create secret generic raypar-bucket --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raypar
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token  # KubeRay makes the token, and keeps it in a Secret named after the cluster.
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # No ranks here. A world's coordinator reserves nothing, so it may be.
    template:
      spec:
        containers:
          - name: ray-head
            image: raypar:0.1.0  # Build deploy/Dockerfile, and put your registry's name here.
            envFrom:  # raypar.launch passes these on to the ranks.
              - secretRef: {name: raypar-bucket}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 6Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: raypar:0.1.0
              resources:
                # One pod for all of a tp group's GPUs, so that NCCL can go peer to peer.
                limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            # Ray's object store takes 30% of the memory limit from here, and NCCL needs some more.
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 48Gi}
