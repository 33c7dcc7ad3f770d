"""One kernel interface, and a set for each device: `reference` (plain torch), `cpu` and `cuda`."""
