"""`celery jobs …`"""
