# One Slurm job for each fit, through submitit. Set others of its keys as in hydra.launcher.partition=short.
defaults:
  - submitit_slurm
name: hybridsde
timeout_min: 60
cpus_per_task: 2
mem_gb: 8
