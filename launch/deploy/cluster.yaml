# A Ray cluster on AWS that autoscales with `rollout.workers`. Replace AMI_ID, then run from the
# checkout:
#
#   .venv/bin/pip freeze --exclude-editable > constraints.txt
#   ray up launch/deploy/cluster.yaml
#   ray dashboard launch/deploy/cluster.yaml    # forwards port 8265, for `ray job submit`
cluster_name: voxrl
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

docker:
  # Ray needs the same Python patch version on all nodes. The default tag has Python 3.10.
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: voxrl

head_node_type: head
available_node_types:
  head:
    # Only the driver runs on the head node, so that a worker cannot crash it.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # An Ubuntu image in this region with Docker, the NVIDIA Container Toolkit and NVIDIA driver
      # 580 or later, which PyTorch needs. The driver of Ray's default image is too old.
      ImageId: &image AMI_ID
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  /home/ray/voxrl: .
rsync_exclude: ["**/.git"]
rsync_filter: [.gitignore]
setup_commands:
  # The constraints give a node that joins later the same library versions.
  - pip install --constraint /home/ray/voxrl/constraints.txt '/home/ray/voxrl[s3]'

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
