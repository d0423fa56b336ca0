"""Jobs on this host: a pool of forked workers, each watched for its time and memory."""
