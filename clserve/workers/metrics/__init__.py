"""A pool's Prometheus metrics: counting them, and exporting them."""
