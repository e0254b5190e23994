# One scoring run on a dedicated cluster, which KubeRay 1.7 creates and then deletes. Edit the two URIs, then run:
#   kubectl apply -f jobs/cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-persona-score
spec:
  entrypoint: ray-persona score s3://YOUR_BUCKET/posts -o s3://YOUR_BUCKET/profiles
  backoffLimit: 3  # each retry resumes the run
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray
              image: &image ray-persona:0.1.0  # built from deploy/Dockerfile, and pushed to your registry
              envFrom: &storage  # AWS_ACCESS_KEY_ID and the like, unless the pods have an identity of their own
                - secretRef: {name: ray-persona-storage, optional: true}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 1
        maxReplicas: 50
        template:
          spec:
            containers:
              - name: ray
                image: *image
                envFrom: *storage
                resources:
                  limits: {cpu: "8", memory: 16Gi}
