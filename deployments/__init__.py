"""The Ray Serve application: ingress, router and engine replicas."""
