"""Folders on a disk or on S3: their files, records and leases."""
