"""The Ingress process: admission, dispatch, failover and the view of the fleet."""
