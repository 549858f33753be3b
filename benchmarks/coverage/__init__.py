"""The coverage study: intervals and tests on data simulated from `populations` of known truth."""
