# What a launcher sees of a sweep. The jobs are composed beforehand, and it only hands out their numbers.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
job: 0
hydra:
  output_subdir: null
  job: {chdir: false}
  sweep: {subdir: .}
