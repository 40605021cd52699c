# @package _global_
# The drift to transfer, from the walks of other subjects.
defaults:
  - mocap
data: {part: others}
