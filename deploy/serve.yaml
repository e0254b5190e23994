# For a Ray cluster whose nodes have ray-persona, RAY_PERSONA_API_KEY and the variables of deploy/serve.env.
#   serve deploy deploy/serve.yaml
# To roll out a new model, list its directory under `model` and deploy again.
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}
logging_config: {enable_access_log: false}
applications:
  - name: ray-persona
    route_prefix: /
    import_path: ray_persona.runtime.serve.application:build
    args:  # the flags of `ray-persona serve`, with underscores
      model: [big5, mbti, emotion]
      min_replicas: 1
      max_replicas: 8
      max_profile_replicas: 16
