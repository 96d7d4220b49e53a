# A Ray cluster on your own machines, over SSH. Fill in the placeholders, and from the root of the checkout:
#
#   pip wheel --no-deps --wheel-dir dist .
#   pip list --format=freeze | grep ^ray== > dist/ray.txt
#   ray submit --start deploy/cluster/ssh.yaml deploy/job/job.py -- MODEL INPUT OUTPUT
#
# Each machine needs rsync, ld, and the same Python with its venv module. See docs/deploy.md.
cluster_name: clserve

provider:
  type: local
  head_ip: HEAD_IP
  worker_ips: [WORKER_IP] # any number, or none

auth:
  ssh_user: SSH_USER
  ssh_private_key: SSH_KEY_FILE # Ray copies it to the head, which logs in to the workers

auth_mode: token # Ray copies your ~/.ray/auth_token to each node, and first makes one if you have none

file_mounts:
  ~/.clserve-node/wheels: dist
  ~/.clserve-node/scripts: deploy/cluster

cluster_synced_files:
  - ~/.clserve-node/versions.txt

head_setup_commands:
  - bash ~/.clserve-node/scripts/install.sh head
worker_setup_commands:
  - bash ~/.clserve-node/scripts/install.sh worker

# A node takes the address at which SSH reached it. Left to guess, Ray may pick another of its networks.
head_start_ray_commands:
  - ray stop
  # The default autoscaler of Ray 2.61 never starts this provider's workers, so this picks the older one.
  # Without the URL, Ray would send one report to say that statistics are off.
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
    ray start --head --port=6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
  - python ~/.clserve-node/scripts/wait_for_workers.py
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
