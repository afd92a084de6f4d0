-- name: retry
-- uses: lists
local retried = 0
for _, wanted in ipairs(request) do
  local job = load(wanted.key)
  if job and job.failed_at == wanted.failed_at then
    leave(job)
    job.attempts, job.lost, job.cancelled, job.prunable, job.error = nil, nil, nil, nil, nil
    job.available_at = at(0)
    call('HSET', P .. 'messages', job.key, ARGV[wanted.message])
    enter(job, 'ready')
    retried = retried + 1
  end
end
return reply(retried)

-- name: flush
-- uses: lists claims remove
local members
if request.id then
  members = keys_with_id(request.id)
elseif request.keep then
  members = call('ZREVRANGE', P .. 'prunable', request.keep, request.keep + request.limit - 1)
else
  members = call('ZRANGEBYLEX', P .. 'failed', '-', '(' .. request.before, 'LIMIT', 0, request.limit)
end
local to_delete = {}
for _, member in ipairs(members) do
  local job = load(key_of(member))
  if job.state == 'failed' then to_delete[#to_delete + 1] = job end
end
return delete_failed(to_delete)

-- name: prune
-- uses: lists
-- A schema 1 process that deletes a job leaves the job's state behind.
for _, key in ipairs(call('SRANDMEMBER', P .. 'with_state', 100)) do
  if call('HEXISTS', P .. 'jobs', key) == 0 then
    call('DEL', P .. 'state:' .. key)
    call('SREM', P .. 'with_state', key)
  end
end
local list, usage = P .. 'prunable', P .. 'prunable_usage'
local jobs = call('ZCARD', list)
if jobs == 0 then return 0 end
allow_when_full()
-- A writer that does not keep the totals shows in the count, or else is made up for by the expiry.
if tonumber(call('HGET', usage, 'jobs')) ~= jobs then
  local bytes = 0
  for _, member in ipairs(call('ZRANGE', list, 0, -1)) do
    bytes = bytes + stored_bytes(key_of(member))
  end
  call('HSET', usage, 'jobs', jobs, 'bytes', string.format('%d', bytes))
  call('EXPIRE', usage, request.recount_seconds)
end
local to_delete = {}
while jobs > 0 and #to_delete < request.limit do
  local job = load(key_of(call('ZRANGE', list, 0, 0)[1]))
  local bytes = call('HGET', usage, 'bytes') + jobs * request.record_bytes
  if jobs <= request.jobs and bytes <= request.bytes and now - job.failed_at <= request.seconds then
    break
  end
  leave(job)
  to_delete[#to_delete + 1], jobs = job, jobs - 1
end
delete(to_delete)
return #to_delete

-- name: delete
-- uses: lists remove
local to_delete = {}
for _, wanted in ipairs(request) do
  local job = load(wanted.key)
  if job and job.failed_at == wanted.failed_at then to_delete[#to_delete + 1] = job end
end
return delete_failed(to_delete)

-- name: rewrite
-- uses: lists
local changed = 0
for _, one in ipairs(request) do
  if call('HGET', P .. 'messages', one.key) == ARGV[one.old_message]
      and (call('HGET', P .. 'errors', one.key) or '') == (one.old_errors or '')
      and call('HEXISTS', P .. 'tokens', one.key) == 0 then
    call('HSET', P .. 'messages', one.key, ARGV[one.message])
    set_errors(one.key, one.errors or '')
    call('DEL', P .. 'prunable_usage')
    changed = changed + 1
  end
end
return changed
