"""Ray jobs that schedule the plain functions of the other packages."""

import os

# Ray reads this when it is imported. With no cluster to join, it keeps the local node on loopback.
if not os.environ.get("RAY_ADDRESS"):
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
