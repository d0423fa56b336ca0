"""The steps between a graph and a plan. They serve every target."""
