system: van_der_pol
parameters: {mu: 5.5}
noise: 0.25
start: [2, 0]
