# First:  kubectl create secret generic raypar-api-key --from-literal=key=YOUR-KEY
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raypar-model
spec:
  serveConfigV2: |
    applications:
      - name: raypar
        import_path: raypar.serve:application
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          layout: tp=2
          device: cuda
        deployments:
          - name: Model
            autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 12}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and keeps it in a Secret named after the cluster.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # No ranks here.
      template:
        spec:
          containers:
            - name: ray-head
              image: raypar:0.1.0  # Build deploy/Dockerfile, and put your registry's name here.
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
                env:
                  - name: RAYPAR_API_KEY
                    valueFrom:
                      secretKeyRef: {name: raypar-api-key, key: key}
                resources:
                  # One pod for all of a tp group's GPUs, so that NCCL can go peer to peer.
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              # Ray's object store takes 30% of the memory limit from here, and NCCL needs some more.
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 48Gi}
