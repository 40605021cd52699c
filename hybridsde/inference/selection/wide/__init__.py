"""The search for laws beyond polynomials.

A candidate is a monomial times one or two *shapes*, such as sin(k x) or 1/(K + x), which may own constants. Each
state's equation is searched on a weak form of the data, which is a linear regression once the constants are set. The
true likelihood then judges a few finalists. `moves.laws` runs it all. From the bottom up:

    weak_form    the regression's rows, along a path
    shapes       the catalogue of shapes, and the values of their constants that suit the data
    own_terms    a user's terms as shapes
    terms        products of a monomial and shapes, and what they are charged
    projection   the constants of one equation, by variable projection
    pilot        from the data and a first fit to the regressions
    screening    every candidate at once, with its constants on a coarse grid
    beam         the search over one state's equations
    system       the beams of all states
    finalists    whole systems as expressions, with shared constants
"""
