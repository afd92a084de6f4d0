-- A migration is one short script. Work on each stored job is left to `backfill`, whose position is
-- kept in Redis, so racing processes share that work and any process can resume it.

-- name: migrate_to_2
-- Schema 1 processes keep working.
allow_when_full()
call('SET', P .. 'schema_version', 1, 'NX')
if (tonumber(call('GET', P .. 'schema_applied')) or 1) >= 2 then return end
if call('EXISTS', P .. 'ids') == 1 then call('SET', P .. 'backfill_position', '-') end
call('SET', P .. 'schema_applied', 2)

-- name: backfill
-- Gives some jobs of schema 1 their `batch`, and indexes their wait queues. Returns 1 once done.
allow_when_full()
-- The position is a member of `ids`, as a cursor of HSCAN would not survive a restart of Redis.
local start, keys = call('GET', P .. 'backfill_position'), {}
if not start then return 1 end
local members = call('ZRANGEBYLEX', P .. 'ids', start, '+', 'LIMIT', 0, request.limit)
for i, member in ipairs(members) do keys[i] = key_of(member) end
for _, text in ipairs(each_slice(keys, 'HMGET', P .. 'jobs')) do
  if string.find(text, '"line":', 1, true) or string.find(text, '"ties":', 1, true) then
    local job = cjson.decode(text)
    if job.line and job.state == 'blocked' then
      call('ZADD', P .. 'wait_queues', '0', job.line .. ':' .. job.queue)
    end
    local batch = job.ties and string.match(job.ties, '"batch": ?%["batch:([^"]+)"')
    if batch and not job.batch then
      job.batch = batch
      call('HSET', P .. 'jobs', job.key, cjson.encode(job))
    end
  end
end
if #members == request.limit then
  call('SET', P .. 'backfill_position', '(' .. members[#members])
  return 0
end
call('DEL', P .. 'backfill_position')
return 1
