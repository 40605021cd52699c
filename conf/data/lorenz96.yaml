system: lorenz96
size: 8
parameters: {forcing: 8}
noise: 1.0
start: 8
burn_in: 5
