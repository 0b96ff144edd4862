"""`make check-templates`: real chat templates, each behind the router with a scripted model."""
