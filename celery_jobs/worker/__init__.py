"""Claims jobs, keeps their leases and stores their outcomes, for every way of running them."""
