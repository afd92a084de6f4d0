-- Pieces of the statements in this folder, each named there in braces.

-- name: names_of_queues
-- The queues that have unfinished jobs, by state. One index probe leads from each to the next.
states (state) AS (VALUES ('ready'), ('scheduled'), ('blocked'), ('running')),
names (state, queue) AS (
    SELECT state, (SELECT queue FROM {jobs} AS j WHERE j.state = states.state ORDER BY queue LIMIT 1)
    FROM states
    UNION ALL
    SELECT state, (
        SELECT queue FROM {jobs} AS j WHERE j.state = names.state AND j.queue > names.queue
        ORDER BY queue LIMIT 1
    ) FROM names WHERE queue IS NOT NULL
)
