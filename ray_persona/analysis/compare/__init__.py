"""The `compare` command: regressions of a finished run's scores on a variable, by user.

`api.compare` resolves the options into a `variables.Specification`. `rows.UserRows` reads the users' means,
`design.Design` converts them to independent observations, and `regression.fit_outcomes` tests every score.
"""
