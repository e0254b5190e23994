# A long-running Ray cluster for `ray-persona submit`, on KubeRay 1.7. Its workers scale from zero.
#   kubectl apply -f cluster/kuberay.yaml
#   kubectl port-forward service/ray-persona-head-svc 8265
#   export RAY_AUTH_TOKEN=$(kubectl get secret ray-persona -o jsonpath='{.data.auth_token}' | base64 -d)
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray-persona
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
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
      minReplicas: 0
      maxReplicas: 20
      template:
        spec:
          containers:
            - name: ray
              image: *image
              envFrom: *storage
              resources:
                limits: {cpu: "8", memory: 16Gi}
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 8
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: *image
              envFrom: *storage
              resources:
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
