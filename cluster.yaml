# An AWS cluster for retlab: a CPU head, and GPU workers that come and go with the work. See docs/cluster.md.
# Replace each CHANGE-ME, then run `ray up cluster.yaml` in this folder.
cluster_name: retlab
max_workers: 4
idle_timeout_minutes: 10
auth_mode: token

# Ray's default security group lets in SSH and the cluster's own nodes, and nothing else.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: retlab
  run_options:
    - --ulimit nofile=65536:65536
    # Shared storage: runs, prepared datasets and cached features go here.
    - --env RETLAB_HOME=s3://CHANGE-ME/retlab
    - --env AWS_REGION=us-west-2
    - --env RAY_JOB_STOP_WAIT_TIME_S=120  # lets `ray job stop` save a checkpoint
    - --env RAY_USAGE_STATS_ENABLED=0

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}  # half of its cores; the rest are for the job's driver and Ray itself
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu_worker:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      InstanceMarketOptions: {MarketType: spot}  # delete this line for on-demand workers
      # Ray gives only the head a role. This one needs to read and write the bucket.
      IamInstanceProfile: {Name: CHANGE-ME}
      BlockDeviceMappings: *disk

file_mounts:
  ~/retlab: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - cd ~/retlab && pip install --constraint requirements.lock --editable .

# The head starts in the project's folder, so that `ray job submit jobs/pretrain.py` finds the script.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/retlab && ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
