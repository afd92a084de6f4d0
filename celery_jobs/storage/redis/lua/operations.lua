-- name: push
-- uses: lists push
if request.when_full then allow_when_full() end
push(request.jobs)
return reply(1)

-- name: turn
-- uses: lists claims push values finish
allow_when_full()
local dropped = finish(request.ended)
if request.limit == 0 then return reply({dropped, {{}, {}, {}}}) end
if request.reap then
  local lost = call('ZRANGEBYSCORE', P .. 'running', '-inf', '(' .. at(0), 'LIMIT', 0, 2000)
  end_claims(lost)
  for _, key in ipairs(lost) do
    local job = load(key)
    job.lost = (job.lost or 0) + 1
    enter(job, 'ready')
  end
end
local candidates, bound = {}, '(' .. (501 - request.min_priority)
for position, queue in ipairs(request.queues) do
  if call('SISMEMBER', P .. 'paused', queue) == 0 then
    local step = math.max(request.limit, 2000)
    for _, member in ipairs(call('ZRANGEBYSCORE', P .. 'due:' .. queue, '-inf', at(0), 'LIMIT', 0, step)) do
      local job = load(key_of(member))
      leave(job)
      enter(job, 'ready')
    end
    local first = call('ZRANGEBYLEX', P .. 'ready:' .. queue, '-', bound, 'LIMIT', 0, request.limit)
    for rank, member in ipairs(first) do
      local order = (string.sub(member, 1, 3) * 1e6 + rank) * 1e6 + position
      candidates[#candidates + 1] = {order, member, queue}
    end
  end
end
if #request.queues > 1 then table.sort(candidates, function(a, b) return a[1] < b[1] end) end
local keys, taken, bytes = {}, {}, 0
for i = 1, math.min(request.limit, #candidates) do
  local _, member, queue = unpack(candidates[i])
  keys[i], taken[queue] = key_of(member), (taken[queue] or 0) + 1
  bytes = bytes + call('HSTRLEN', P .. 'messages', keys[i])
  if bytes > request.max_bytes then break end
end
for queue, count in pairs(taken) do call('ZREMRANGEBYRANK', P .. 'ready:' .. queue, 0, count - 1) end
local fields = each_slice(keys, 'HMGET', P .. 'jobs')
for _, text in ipairs(fields) do
  -- Decoding is most of a claim's cost, and only these two kinds of job are in other lists.
  if string.find(text, '"line":', 1, true) or string.find(text, '"cancelled":', 1, true) then
    leave(cjson.decode(text))
  end
end
start_claims(keys, request.token, request.lease)
return reply({dropped, records(keys, fields)})

-- name: claim_line
-- uses: lists claims push
allow_when_full()
local line, keys = line_key(request.line, request.queue), {}
local members = call('ZRANGEBYLEX', line, '-', '+', 'LIMIT', 0, request.limit)
for i, member in ipairs(members) do keys[i] = key_of(member) end
-- As leave does, for all at once and with no need to read them.
each_slice(members, 'ZREM', line)
for _, list in ipairs({'ready:', 'blocked:', 'due:'}) do
  each_slice(members, 'ZREM', P .. list .. request.queue)
end
each_slice(keys, 'SREM', P .. 'cancelled:' .. request.queue)
start_claims(keys, request.token, request.lease)
wake(request.line, request.queue, 1, 0)
return reply(records(keys))

-- name: renew
-- uses: lists claims
allow_when_full()
local lost = {}
for i, key in ipairs(request.keys) do
  if holds(key, request.tokens[i]) then
    call('ZADD', P .. 'running', at(request.lease), key)
    if request.started then
      local job = load(key)
      job.started = true
      save(job)
    end
  else
    lost[#lost + 1] = i - 1
  end
end
return lost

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
local doomed = {}
for _, member in ipairs(members) do
  local job = load(key_of(member))
  if job.state == 'failed' then doomed[#doomed + 1] = job end
end
return delete_failed(doomed)

-- name: prune
-- uses: lists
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
local doomed = {}
while jobs > 0 and #doomed < request.limit do
  local job = load(key_of(call('ZRANGE', list, 0, 0)[1]))
  local bytes = call('HGET', usage, 'bytes') + jobs * request.record_bytes
  if jobs <= request.jobs and bytes <= request.bytes and now - job.failed_at <= request.seconds then
    break
  end
  leave(job)
  doomed[#doomed + 1], jobs = job, jobs - 1
end
delete(doomed)
return #doomed

-- name: delete
-- uses: lists remove
local doomed = {}
for _, wanted in ipairs(request) do
  local job = load(wanted.key)
  if job and job.failed_at == wanted.failed_at then doomed[#doomed + 1] = job end
end
return delete_failed(doomed)

-- name: count
local total = 0
for _, queue in ipairs(request.queue and {request.queue} or call('SMEMBERS', P .. 'queues')) do
  for _, state in ipairs({'ready', 'scheduled', 'blocked'}) do
    total = total + call('ZCARD', P .. state .. ':' .. queue)
  end
  total = total - call('SCARD', P .. 'cancelled:' .. queue)
end
return total

-- name: page
-- Members of a sorted list from a cursor on, each followed by the size of its message.
local command = request.reverse and 'ZREVRANGEBYLEX' or 'ZRANGEBYLEX'
local last, rows = request.reverse and '-' or '+', {}
for i, member in ipairs(call(command, P .. request.list, request.cursor, last, 'LIMIT', 0, request.limit)) do
  rows[i] = {member, call('HSTRLEN', P .. 'messages', key_of(member))}
end
return rows

-- name: fetch
-- uses: claims
local keys = request.id and keys_with_id(request.id) or request.keys
local found = records(keys)
found[4] = each_slice(keys, 'HMGET', P .. 'tokens')
return found

-- name: running
local keys = call('HKEYS', P .. 'tokens')
return each_slice(keys, 'HMGET', P .. 'jobs')

-- name: cancel
-- uses: lists remove
cancel(request)
return reply(1)

-- name: purge
-- uses: lists remove
local list = P .. request.state .. ':' .. request.queue
local members = call('ZRANGEBYLEX', list, request.cursor, '+', 'LIMIT', 0, request.limit)
local doomed, tied = {}, 0
for _, member in ipairs(members) do
  local job = load(key_of(member))
  if not job.ties and job.created_at <= request.before then
    leave(job)
    doomed[#doomed + 1] = job
  elseif job.ties and not job.cancelled then
    cancel_job(job)
    tied = tied + 1
  end
end
delete(doomed)
return reply({#doomed + tied, members[#members] or false})

-- name: next_due
local soonest = false
for _, queue in ipairs(request) do
  local deadline = call('ZRANGE', P .. 'due:' .. queue, 0, 0, 'WITHSCORES')[2]
  if deadline and call('SISMEMBER', P .. 'paused', queue) == 0 then
    soonest = math.min(soonest or math.huge, deadline - now)
  end
end
return soonest and tostring(soonest)

-- name: clock
return at(0)

-- name: set_values
-- uses: values
allow_when_full()
return write_values(request.values, request.limits)

-- name: add_member
allow_when_full()
local set = P .. 'value:' .. request.name
call('SADD', set, request.member)
if request.ttl then call('PEXPIRE', set, request.ttl) else call('PERSIST', set) end
return call('SCARD', set)

-- name: post
allow_when_full()
local board = P .. 'board:' .. request.board
local oldest = string.format('%d', now * 1000 - request.ttl)
call('XADD', board, 'MINID', '~', oldest, '*', 'notice', ARGV[2])
call('PEXPIRE', board, request.ttl)
news[request.board] = true
return reply(1)

-- name: look
-- uses: claims
local values, held = {}, {}
for i, name in ipairs(request.names) do values[i] = call('GET', P .. 'value:' .. name) end
for i, key in ipairs(request.keys) do
  held[i] = holds(key, request.tokens[i]) and call('HGET', P .. 'jobs', key)
end
return {at(0), values, held}

-- name: commit
-- uses: lists claims push values finish remove
for _, expected in ipairs(request.expected) do
  local seen = expected.data and ARGV[expected.data] or false
  if call('GET', P .. 'value:' .. expected.name) ~= seen then return false end
end
for i, key in ipairs(request.keys) do
  if not holds(key, request.tokens[i]) then return false end
end
if #request.keys > 0 or #request.ended.keys > 0 or #request.jobs == 0 then
  allow_when_full()
else
  call('SETRANGE', P .. 'nothing', 0, '')  -- A full Redis refuses this, and it makes no key.
end
write_values(request.values)
for _, new in ipairs(request.ties) do
  if holds(new.key, new.token) then
    local job = load(new.key)
    job.ties = new.ties
    save(job)
  end
end
local dropped = finish(request.ended)
push(request.jobs)
cancel(request.cancel)
for _, one in ipairs(request.wakes) do wake(unpack(one)) end
return reply(dropped)

-- name: peek
-- uses: lists
local since = call('ZRANGE', line_key(request.line, request.queue), 0, request.limit - 1)
for i, member in ipairs(since) do
  local job = load(key_of(member))
  since[i] = job.available_at or job.created_at
end
return since

-- name: pause
call(request.paused and 'SADD' or 'SREM', P .. 'paused', request.queue)
news[request.queue], news[request.news] = true, true
return reply(1)

-- name: tallies
local rows = {}
for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
  for _, state in ipairs({'ready', 'scheduled', 'blocked'}) do
    -- The oldest is the first of one of the priorities.
    local list, oldest = P .. state .. ':' .. queue, nil
    local member = call('ZRANGE', list, 0, 0)[1]
    while member do
      if not oldest or key_of(member) < oldest then oldest = key_of(member) end
      local lower = '[' .. (string.sub(member, 1, 3) + 1)
      member = call('ZRANGEBYLEX', list, lower, '+', 'LIMIT', 0, 1)[1]
    end
    local jobs = call('ZCARD', list)
    if state == 'ready' then jobs = jobs - call('SCARD', P .. 'cancelled:' .. queue) end
    if jobs > 0 then
      local job = load(oldest)
      rows[#rows + 1] = {queue, state, jobs, job.available_at or job.created_at}
    end
  end
end
return rows

-- name: failure_groups
local rows = {}
for i, group in ipairs(call('SMEMBERS', P .. 'groups')) do
  local list = P .. 'group:' .. group
  rows[i] = {group, call('ZCARD', list), call('ZREVRANGE', list, 0, 0)[1]}
end
return rows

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
