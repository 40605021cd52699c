# @package _global_
# The candidate terms, and how they are selected.
library: auto          # polynomial; wide, for laws such as sin(x) or x/(K + x); auto takes wide if it clearly wins
degree: 3              # the highest degree of the candidate monomials
terms: []              # more candidate terms, such as [sin(x),cos(x)]
keep: {}               # terms forced in, by state, such as keep.y=[x]
forbid: {}             # terms forced out, by state
select: search         # how terms are chosen: search, threshold, lasso, ridge, elastic_net, none
threshold: null        # the cut of select=threshold; tuned unless given
