system: ornstein_uhlenbeck
parameters: {rate: 1, mean: 0}
noise: 1.0
