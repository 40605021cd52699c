system: double_well
parameters: {a: 1, b: 1}
noise: 0.7
start: 1
