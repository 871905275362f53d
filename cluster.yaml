# An AWS cluster for retlab: a CPU head, and workers that come and go with the work.
# Follow docs/cluster.md: it makes the bucket, the two roles and the secrets. Then run `ray up cluster.yaml` here.
cluster_name: retlab
max_workers: 6
idle_timeout_minutes: 10
auth_mode: token

# Ray's default security group lets in SSH and the cluster's own nodes, and nothing else.
provider:
  type: aws
  region: us-west-2
  # One zone, since AWS bills the gradients that cross zones. If it has no GPUs to spare, name another.
  availability_zone: us-west-2a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: retlab
  run_options:
    - --ulimit nofile=65536:65536
    # Shared storage: runs, prepared datasets, cached features and MLflow's history go here.
    - --env RETLAB_HOME=s3://CHANGE-ME/retlab
    - --env AWS_REGION=us-west-2
    - --env AWS_DEFAULT_REGION=us-west-2
    # The pseudonym key and the Hugging Face token are files, so they are in no command line or log.
    - --env XDG_CONFIG_HOME=/home/ray/secrets
    - --env HF_TOKEN_PATH=/home/ray/secrets/retlab/hf_token
    - --env RAY_JOB_STOP_WAIT_TIME_S=120  # lets `ray job stop` save a checkpoint
    - --env RAY_USAGE_STATS_ENABLED=0

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}  # half of its cores; the rest are for the job's driver and Ray itself
    node_config:
      InstanceType: m6i.2xlarge
      # AWS's newest image with Docker and NVIDIA's driver. Ray's default has a driver for CUDA 11, and torch needs 13.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # The role that Ray would make may not pass the workers theirs, so none of them could start.
      IamInstanceProfile: {Name: retlab-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu_worker:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    docker:
      worker_run_options: [--gpus all]
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}  # delete this line for on-demand workers
      IamInstanceProfile: {Name: retlab-worker}
      BlockDeviceMappings: *disk
  cpu_worker:  # for `prepare`, probes and decoding, so that no GPU is rented for them
    min_workers: 0
    max_workers: 2
    resources: {CPU: 32}
    node_config:
      InstanceType: c6i.8xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: retlab-worker}
      BlockDeviceMappings: *disk

# An allow-list. Never mount this whole folder: photographs and tables in it would go to every node.
file_mounts:
  ~/retlab/platform: platform
  ~/retlab/jobs: jobs
  ~/retlab/tune_spaces: tune_spaces
  ~/retlab/pyproject.toml: pyproject.toml
  ~/retlab/requirements.lock: requirements.lock
  ~/retlab/README.md: README.md
  ~/secrets/retlab: ~/.config/retlab  # `make secrets` fills it
# In case any were put among the code.
rsync_exclude:
  - __pycache__
  - "*.[jJ][pP]*[gG]"
  - "*.[pP][nN][gG]"
  - "*.[tT][iI][fF]*"
  - "*.[bB][mM][pP]"
  - "*.[dD][cC][mM]"
  - "*.[cCtT][sS][vV]"
  - "*.[xX][lL][sS]*"
  - "*.[oO][dD][sS]"
  - "*.parquet"

setup_commands:
  - sudo chown "$(id -u)" ~/retlab ~/secrets  # Docker makes the folders above a mount for root
  - cd ~/retlab && pip install --constraint requirements.lock --editable ".[clip,onnx]"
head_setup_commands: []  # Ray's default installs boto3, which retlab brings

# The head starts in the project's folder, so that `ray job submit jobs/pretrain.py` finds the script.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/retlab && ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
