"""What /metrics shows. docs/monitoring.md lists every series.

Replicas come and go, so whatever must add up is counted in the ingresses. Each process keeps its
own counts, and shows them under its own label: no counter is a sum that could fall.
"""
