"""Covariances, their structure and splitting, and normal equations."""
