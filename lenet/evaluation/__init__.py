"""The Classifier, and what it reports: metrics and plots."""
