"""Jobs on a Dask cluster.

    engine ─ executor ═ client ─ Dask's scheduler ─ outpost (in a Dask worker) ═ foreman ─ pool

Each ═ leads to a child process, which keeps Dask's threads apart from the processes that fork.
"""
