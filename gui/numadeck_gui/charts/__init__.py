"""Live figures and charts. They show measured data only."""
