# Defaults and named profiles, so that one job file can move between clusters.
# For a whole site: /etc/resumer/config.yaml. For one user: ~/.config/resumer/config.yaml.
# The user's file wins over the site's, a profile over the defaults, and the job file over all.
# Any job-file key may stand here, except those that name one job's script or directory.

defaults:
  profile: preemptible        # for jobs that name none
  preemption:
    signal: USR2              # the time-limit warning; choose one that nothing else here uses
    warning: 2m
  # network_interface: ib0    # for gloo and NCCL
  # setup: [module load cuda]

profiles:
  preemptible:
    slurm:
      partition: low
      # account: my-lab
      # qos: scavenger
    checkpoint: {every: auto}

  urgent:
    slurm: {partition: high}

  container:
    # torchrun and the ranks run inside. The image needs python3, torch and resumer.
    container: [apptainer, exec, --nv, /shared/images/pytorch.sif]
