"""From a request to a report: plan, run jobs, select, store and publish."""
