# The service on KubeRay 1.7. Serve adds replicas under load, and KubeRay adds the pods that they need.
#   kubectl apply -f deploy/rayservice.yaml
#   kubectl patch secret ray-persona-api -p "{\"stringData\": {\"key\": \"$(openssl rand -hex 32)\"}}"
#   kubectl port-forward service/ray-persona-api-serve-svc 8000
# The pods do not start until the secret has its key.
apiVersion: v1
kind: Secret
metadata:
  name: ray-persona-api
type: Opaque
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: ray-persona-api
spec:
  upgradeStrategy: {type: NewCluster}
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    logging_config: {enable_access_log: false}
    applications:
      - name: ray-persona
        route_prefix: /
        import_path: ray_persona.runtime.serve.application:build
        args:
          model: [big5, mbti, emotion]
          min_replicas: 1
          max_replicas: 8
          max_profile_replicas: 16
        deployments:
          - name: front
            num_replicas: 2
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata: &labels
          labels: {app: ray-persona-api}
        spec:
          securityContext: &unprivileged {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: ray
              image: &image ray-persona:0.1.0  # built from deploy/Dockerfile, and pushed to your registry
              env: &environment  # deploy/serve.env explains these
                - name: RAY_PERSONA_API_KEY
                  valueFrom:
                    secretKeyRef: {name: ray-persona-api, key: key}
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: ray_persona.runtime.serve.gate.proxy_middleware
                - {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
                - {name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "0"}
                - {name: RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S, value: "1"}
                # Each upgrade makes a cluster with a new token, which Prometheus would not have.
                - {name: RAY_AUTH_SKIP_METRICS, value: "1"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      # For GPUs: the CUDA image, `nvidia.com/gpu: "1"` among the limits, and `gpu_share: 0.25` among the args.
      - groupName: replicas
        minReplicas: 1
        maxReplicas: 8
        template:
          metadata: *labels
          spec:
            securityContext: *unprivileged
            terminationGracePeriodSeconds: 330
            containers:
              - name: ray
                image: *image
                env: *environment
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: metrics, containerPort: 8080}
                resources:
                  limits: {cpu: "4", memory: 8Gi}
