# @package _global_
# A diagonal G, whose variances are polynomials that are selected like the drift's terms.
noise: state
