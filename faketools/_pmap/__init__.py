"""`fake_pmap`. Its engines are in `_replicas`."""
