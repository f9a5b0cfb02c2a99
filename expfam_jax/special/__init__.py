"""Special functions, in forms whose values and derivatives have no catastrophic cancellation."""
