"""The store's disk tier, which the config calls "nvme"."""
