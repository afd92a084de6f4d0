-- name: empty_log
PRAGMA wal_checkpoint(TRUNCATE)

-- name: free_bytes
SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size

-- name: fill
INSERT INTO celery_jobs_values (name, size, value)
VALUES ('filler:' || hex(randomblob(8)), 0, zeroblob(?))

-- name: free_filler
DELETE FROM celery_jobs_values
WHERE name = (SELECT min(name) FROM celery_jobs_values WHERE name GLOB 'filler:*')

-- name: is_filled
SELECT 1 FROM celery_jobs_values WHERE name = 'free-pages'

-- name: mark_filled
INSERT OR REPLACE INTO celery_jobs_values (name, size) VALUES ('free-pages', 0)

-- name: is_clean
SELECT 1 FROM celery_jobs_values WHERE name = 'free-pages' AND size = 1

-- name: mark_clean
INSERT OR REPLACE INTO celery_jobs_values (name, size) VALUES ('free-pages', 1)
