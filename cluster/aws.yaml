# Ray on AWS: a small head, and spot workers that scale with the load. From the repository's root:
#   ray up cluster/aws.yaml && ray dashboard cluster/aws.yaml
# Only SSH is open. The dashboard listens on the head's loopback, and `ray dashboard` tunnels to it.
cluster_name: ray-persona
auth_mode: token
max_workers: 20
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2  # the region of your bucket
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  container_name: ray
  image: rayproject/ray:2.61.0-py314-gpu  # it also runs where there is no GPU

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver and nothing else
    node_config:
      InstanceType: m7i.xlarge
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  cpu:  # reading and aggregation; without --gpu, the models too
    min_workers: 0
    max_workers: 12
    resources: {CPU: 16}
    node_config:
      InstanceType: m7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      # Ray creates this profile for the head. Prefer your own, restricted to your bucket.
      IamInstanceProfile: &profile {Name: ray-autoscaler-v1}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

file_mounts:  # only what `pip install` reads: a checkout often contains corpora and outputs too
  ~/ray-persona/pyproject.toml: pyproject.toml
  ~/ray-persona/README.md: README.md
  ~/ray-persona/ray_persona: ray_persona
rsync_exclude: ["**/__pycache__"]
setup_commands:
  - pip install ~/ray-persona

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
