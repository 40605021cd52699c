equations:
  x: y
  y: mu*(1 - x**2)*y - x
parameters:
  mu: null
