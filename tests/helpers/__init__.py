"""What the tests share: oracles, the catalogue of metrics, seeded data and short cuts."""
