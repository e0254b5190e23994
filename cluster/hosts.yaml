# Ray on your own machines, over SSH. Fill in the addresses and the user; then, from the repository's root:
#   ray up cluster/hosts.yaml && ray dashboard cluster/hosts.yaml
# Each machine needs the same release of Python 3.14 as `python3`. Starting stops any other Ray there.
cluster_name: ray-persona
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: YOUR_USER

file_mounts:  # only what `pip install` reads: a checkout often contains corpora and outputs too
  ~/ray-persona/pyproject.toml: pyproject.toml
  ~/ray-persona/README.md: README.md
  ~/ray-persona/ray_persona: ray_persona
rsync_exclude: ["**/__pycache__"]
setup_commands:
  - python3 -m venv ~/ray-persona-env && ~/ray-persona-env/bin/pip install ~/ray-persona
  # The launcher and the jobs find `ray` and `python` through the login shell.
  - grep -q ray-persona-env ~/.bashrc || echo '. ~/ray-persona-env/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
