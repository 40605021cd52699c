system: lorenz
parameters: {sigma: 10, rho: 28, beta: 2.6666666666666665}
noise: 1.0
start: [1, 1, 28]
