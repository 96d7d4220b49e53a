# One job on a Ray cluster of its own, under KubeRay 1.6 or later. Fill in REGISTRY and BUCKET, and:
#
#   kubectl create secret generic clserve-s3 --from-env-file=aws.env
#   kubectl apply -f deploy/rayjob.yaml
#   kubectl wait rayjob/clserve --for=jsonpath='{.status.jobDeploymentStatus}'=Running --timeout=30m
#   kubectl logs --follow job/clserve --pod-running-timeout=10m
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: clserve
spec:
  entrypoint: >-
    clserve run s3://BUCKET/model.onnx s3://BUCKET/photos s3://BUCKET/results
    --resize 256 --crop 224 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225
    --device gpu --metrics-port 9400 --metrics-host 0.0.0.0
  backoffLimit: 2 # each retry gets a new cluster, and resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # the images' RAY_VERSION
    authOptions:
      mode: token # KubeRay makes a Secret, and gives it to each pod
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # leaves the head to the driver
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/clserve:cpu
              envFrom:
                - secretRef: { name: clserve-s3, optional: true } # the driver passes AWS_* on to its tasks
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: clserve, containerPort: 9400 }
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: REGISTRY/clserve:nvidia
                resources:
                  requests: { cpu: "8", memory: 24Gi, nvidia.com/gpu: "1" }
                  limits: { cpu: "8", memory: 24Gi, nvidia.com/gpu: "1" }
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
