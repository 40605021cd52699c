equations:
  x: sigma*(y - x)
  y: x*(rho - z) - y
  z: x*y - beta*z
parameters:
  sigma: [10, 1]
  rho: [28, 1]
  beta: [2.667, 1]
