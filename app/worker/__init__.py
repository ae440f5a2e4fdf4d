"""What a Celery worker process needs besides the passes themselves."""
