# The three servers, a worker, the example Flask app and the dashboard, for development.
#
#   export QUEUE_KEY=$(openssl rand -hex 32)
#   docker compose up --wait
#   curl -X POST 'http://127.0.0.1:8000/signup?email=ada@example.com'
#   docker compose logs dashboard     # Its token. It is at http://127.0.0.1:5566/
#
# JOBS_BROKER=jobs+redis://redis or JOBS_BROKER=amqp://jobs:jobs@rabbitmq picks another deployment.

x-app: &app
  build: .
  environment:
    BROKER_URL: ${JOBS_BROKER:-jobs+postgresql://jobs:jobs@postgres/jobs}
    # The storage beside a stock broker.
    JOBS_DATABASE_URL: postgresql://jobs:jobs@postgres/jobs
    QUEUE_KEY:
    JOBS_DASHBOARD_TOKEN:
  depends_on:
    redis: { condition: service_healthy }
    postgres: { condition: service_healthy }
    rabbitmq: { condition: service_healthy }

x-often: &often
  interval: 5s
  timeout: 10s
  retries: 12

services:
  redis:
    image: redis:7
    command: redis-server --appendonly yes --maxmemory-policy noeviction
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck: { <<: *often, test: [CMD, redis-cli, ping] }

  postgres:
    image: postgres:17
    environment: { POSTGRES_USER: jobs, POSTGRES_PASSWORD: jobs }
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: { <<: *often, test: [CMD, pg_isready, -h, 127.0.0.1, -U, jobs] }

  rabbitmq:
    image: rabbitmq:3.13
    hostname: rabbitmq # Its data folder is named after the host.
    environment: { RABBITMQ_DEFAULT_USER: jobs, RABBITMQ_DEFAULT_PASS: jobs }
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    healthcheck: { <<: *often, test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, -q, check_port_connectivity] }

  worker:
    <<: *app
    command: celery -A flask_shop worker --concurrency 2
    stop_grace_period: 1m
    healthcheck: { <<: *often, test: [CMD, celery, -A, flask_shop, jobs, doctor] }

  web:
    <<: *app
    command: gunicorn --bind 0.0.0.0:8000 flask_shop:web
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]

  dashboard:
    <<: *app
    command: celery -A flask_shop jobs dashboard --host 0.0.0.0 --port 5566
    ports: ["127.0.0.1:5566:5566"]
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5566/static/icon.svg')"]

volumes:
  redis:
  postgres:
  rabbitmq:
