-- name: push
-- uses: lists push
if request.when_full then allow_when_full() end
return reply(push(request.jobs))

-- name: finish_and_claim
-- uses: lists claims push values history finish candidates
-- A large message is left out: passing it through Lua takes four times as long as a plain read.
allow_when_full()
local dropped, listeners = finish(request.ended), call('EXISTS', P .. 'value:' .. request.listeners)
if request.limit == 0 then return reply({dropped, listeners, {{}, {}, {}}}) end
if request.reap then reap(now, 2000) end
local queues = open_queues(request.queues, request.limit)
local found, positions = candidates(queues, request.limit, request.min_priority)
local keys, small, taken, bytes = {}, {}, {}, 0
for i, key in ipairs(found) do
  local size, queue = call('HSTRLEN', P .. 'messages', key), queues[positions[i]]
  keys[i], small[i], taken[queue] = key, size > request.large_bytes and '' or key, (taken[queue] or 0) + 1
  bytes = bytes + size
  if bytes > request.max_bytes then break end
end
for queue, count in pairs(taken) do call('ZREMRANGEBYRANK', P .. 'ready:' .. queue, '0', count - 1) end
local fields = each_slice(keys, 'HMGET', P .. 'jobs')
local leaving = {}
for _, text in ipairs(fields) do
  -- Decoding is most of a claim's cost, and only these two kinds of job are in other lists.
  if string.find(text, '"line":', 1, true) or string.find(text, '"cancelled":', 1, true) then
    local job = cjson.decode(text)
    if job.cancelled then
      leave(job)
    elseif job.line then
      local list = wait_queue_key(job.line, job.queue)
      leaving[list] = leaving[list] or {job = job}
      table.insert(leaving[list], place(job))
    end
  end
end
for _, places in pairs(leaving) do leave_wait_queue(places.job.line, places.job.queue, places) end
start_claims(keys, request.token, request.lease)
local errors, messages = each_slice(keys, 'HMGET', P .. 'errors'), each_slice(small, 'HMGET', P .. 'messages')
return reply({dropped, listeners, {fields, errors, messages}})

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

-- name: set_lost
-- uses: lists claims
allow_when_full()
for i, key in ipairs(request.keys) do
  if holds(key, request.tokens[i]) then
    local job = load(key)
    job.lost, job.started = request.lost[i], nil
    save(job)
  end
end

-- name: when_a_lease_has_ended
return #call('ZRANGEBYSCORE', P .. 'running', '-inf', '(' .. at(0), 'LIMIT', 0, 1) > 0 and at(0)

-- name: reap
-- uses: lists claims push values history finish
allow_when_full()
return reply(reap(math.min(request.instant or now, now), request.limit))

-- name: cancel
-- uses: lists remove
return reply(cancel(request.keys))

-- name: make_due
-- uses: lists
allow_when_full()
local changed = 0
for _, key in ipairs(request) do
  local job = load(key)
  if job and job.state == 'scheduled' and call('HEXISTS', P .. 'tokens', key) == 0 then
    leave(job)
    job.available_at = at(0)
    enter(job, 'ready')
    changed = changed + 1
  end
end
return reply(changed)

-- name: purge
-- uses: lists remove
local list = P .. request.state .. ':' .. request.queue
local members = call('ZRANGEBYLEX', list, request.cursor, '+', 'LIMIT', 0, request.limit)
local to_delete, cancelled = {}, 0
for _, member in ipairs(members) do
  local job = load(key_of(member))
  if not job.ties and job.created_at <= request.before then
    leave(job)
    to_delete[#to_delete + 1] = job
  elseif job.ties and not job.cancelled then
    cancel_job(job)
    cancelled = cancelled + 1
  end
end
delete(to_delete)
return reply({#to_delete + cancelled, members[#members] or false})

-- name: forget_queues
-- Drops some names of queues that have no job in any state, as each name makes counting slower.
if call('SCARD', P .. 'queues') <= request.keep then return 0 end
allow_when_full()
local is_empty, forgotten = {}, 0
for _, queue in ipairs(call('SRANDMEMBER', P .. 'queues', request.limit)) do
  local lists = {P .. 'ready:' .. queue, P .. 'scheduled:' .. queue, P .. 'blocked:' .. queue}
  if call('EXISTS', unpack(lists)) == 0 then is_empty[queue] = true end
end
if not next(is_empty) then return 0 end
for _, key in ipairs(call('HKEYS', P .. 'tokens')) do is_empty[load(key).queue] = nil end
for _, group in ipairs(call('SMEMBERS', P .. 'groups')) do is_empty[string.match(group, '%Z*')] = nil end
for queue in pairs(is_empty) do forgotten = forgotten + call('SREM', P .. 'queues', queue) end
return forgotten

-- name: next_due
local soonest = false
for _, queue in ipairs(request) do
  local deadline = call('ZRANGE', P .. 'due:' .. queue, 0, 0, 'WITHSCORES')[2]
  if deadline and call('SISMEMBER', P .. 'paused', queue) == 0 then
    soonest = math.min(soonest or math.huge, deadline - now)
  end
end
return soonest and tostring(soonest)

-- name: pause
call(request.paused and 'SADD' or 'SREM', P .. 'paused', request.queue)
notify[request.queue], notify[request.control_topic] = true, true
return reply(1)

-- name: set_job_state
-- uses: lists claims
if not holds(request.key, request.token) then return 0 end
allow_when_full()
call('HSET', P .. 'state:' .. request.key, request.name, ARGV[request.data])
if call('SADD', P .. 'with_state', request.key) == 1 then
  local job = load(request.key)
  job.has_state = true
  save(job)
end
return 1

-- name: job_state
if call('HEXISTS', P .. 'jobs', request.key) == 0 then return {} end
return call('HGETALL', P .. 'state:' .. request.key)

-- name: clock
return at(0)
