# A Ray cluster on AWS: an on-demand head, and spot GPU workers that exist only while a job asks for them.
# Fill in AMI_ID, make the two instance profiles (see docs/deploy.md), and from the root of the checkout:
#
#   pip wheel --no-deps --wheel-dir dist .
#   pip list --format=freeze | grep ^ray== > dist/ray.txt
#   ray submit --start deploy/cluster/aws.yaml deploy/job/job.py -- \
#     s3://BUCKET/model.onnx s3://BUCKET/photos s3://BUCKET/results --device gpu --workers 4 --start-timeout 1200
cluster_name: clserve
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # a stopped instance's disk is still billed

auth:
  ssh_user: ubuntu

auth_mode: token # Ray copies your ~/.ray/auth_token to each node, and first makes one if you have none

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      # Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04). One image gives all nodes the same Python.
      ImageId: &image AMI_ID
      IamInstanceProfile: { Name: clserve-head }
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 150, VolumeType: gp3 }
  gpu:
    min_workers: 0
    max_workers: 4
    resources: { CPU: 16, GPU: 1 }
    node_config:
      InstanceType: g6.4xlarge # one L4, and 16 vCPUs to decode for it
      ImageId: *image
      IamInstanceProfile: { Name: clserve-worker } # Ray gives workers none, and these read and write the bucket
      BlockDeviceMappings: *disk
      InstanceMarketOptions: { MarketType: spot }

file_mounts:
  ~/.clserve-node/wheels: dist
  ~/.clserve-node/scripts: deploy/cluster

cluster_synced_files:
  - ~/.clserve-node/versions.txt

setup_commands:
  # A new instance runs apt itself, and holds its locks meanwhile.
  - cloud-init status --wait || true
  - for try in $(seq 30); do sudo apt-get update -qq && break; sleep 10; done
  - sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -qq binutils python3-venv
head_setup_commands:
  - bash ~/.clserve-node/scripts/install.sh head
  - python -m pip install --quiet boto3 # for the autoscaler
worker_setup_commands:
  - sudo mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 | sudo tee /etc/OpenCL/vendors/nvidia.icd
  - bash ~/.clserve-node/scripts/install.sh worker

head_start_ray_commands:
  - ray stop
  # Without the URL, Ray would send one report to say that statistics are off.
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
