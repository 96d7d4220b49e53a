"""Measures the tables of docs/performance.md. From the checkout, with the `headline` extra:

python -m benchmarks.headline gpu
python -m benchmarks.headline cpu
python -m benchmarks.headline chart    # draws docs/headline.svg from that page
"""
