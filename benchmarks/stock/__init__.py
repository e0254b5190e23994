"""The baselines: conventional implementations of each model, neither tuned nor slowed down."""
