# A shape for the built-in residual. A file of this group may instead name your own torch module by `_target_`.
width: 128
depth: 2
