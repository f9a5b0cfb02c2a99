"""The computation of log Z, its derivatives and its partial sums from an integrand."""
