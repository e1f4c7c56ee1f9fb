"""The stored formats: bundles, engine records and snapshots."""
