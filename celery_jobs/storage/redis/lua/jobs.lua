-- name: push
-- uses: lists push
if request.when_full then allow_when_full() end
return reply(push(request.jobs))

-- name: finish_and_claim
-- uses: lists claims push values finish
allow_when_full()
local dropped = finish(request.ended)
if request.limit == 0 then return reply({dropped, {{}, {}, {}}}) end
if request.reap then reap(now, 2000) end
local candidates, bound = {}, '(' .. (501 - request.min_priority)
for position, queue in ipairs(request.queues) do
  if call('SISMEMBER', P .. 'paused', queue) == 0 then
    local step = request.limit > 2000 and request.limit or '2000'
    for _, member in ipairs(call('ZRANGEBYSCORE', P .. 'due:' .. queue, '-inf', at(0), 'LIMIT', '0', step)) do
      local job = load(key_of(member))
      leave(job)
      enter(job, 'ready')
    end
    local first = call('ZRANGEBYLEX', P .. 'ready:' .. queue, '-', bound, 'LIMIT', '0', request.limit)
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
  if i == request.limit then break end
  bytes = bytes + call('HSTRLEN', P .. 'messages', keys[i])
  if bytes > request.max_bytes then break end
end
for queue, count in pairs(taken) do call('ZREMRANGEBYRANK', P .. 'ready:' .. queue, '0', count - 1) end
local fields = each_slice(keys, 'HMGET', P .. 'jobs')
for _, text in ipairs(fields) do
  -- Decoding is most of a claim's cost, and only these two kinds of job are in other lists.
  if string.find(text, '"line":', 1, true) or string.find(text, '"cancelled":', 1, true) then
    leave(cjson.decode(text))
  end
end
start_claims(keys, request.token, request.lease)
return reply({dropped, records(keys, fields)})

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
-- uses: lists claims push values finish
allow_when_full()
return reply(reap(math.min(request.instant or now, now), request.limit))

-- name: cancel
-- uses: lists remove
cancel(request.keys)
return reply(1)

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
