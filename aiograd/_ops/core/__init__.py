"""What every op shares: declaration, promotion, views, in-place writes, tangents and tiles."""
