"""The zarr store: its files, schema, blocks, manifest, lock and format upgrades."""
