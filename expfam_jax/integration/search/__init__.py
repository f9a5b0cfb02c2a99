"""The search for jumps, kinks, poles and narrow peaks of phi and h, by interval arithmetic."""
