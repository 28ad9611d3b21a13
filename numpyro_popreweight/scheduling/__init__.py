"""Dividing the work: into tiles for the cache, and among threads or an executor's workers."""
