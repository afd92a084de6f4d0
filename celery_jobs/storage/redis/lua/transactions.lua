-- name: snapshot
-- uses: claims
local values, held = {}, {}
for i, name in ipairs(request.names) do values[i] = call('GET', P .. 'value:' .. name) end
for i, key in ipairs(request.keys) do
  held[i] = holds(key, request.tokens[i]) and call('HGET', P .. 'jobs', key)
end
return {at(0), values, held}

-- name: commit
-- uses: lists claims push values history finish remove counters
for _, expected in ipairs(request.expected) do
  local seen = expected.data and ARGV[expected.data] or false
  if call('GET', P .. 'value:' .. expected.name) ~= seen then return false end
end
for i, token in ipairs(each_slice(request.keys, 'HMGET', P .. 'tokens')) do
  if token ~= request.tokens[i] then return false end
end
for _, seen in ipairs(request.states) do
  local job = load(seen.key) or {}
  if (job.ties or '') ~= seen.locks or (job.cancelled or false) ~= seen.cancelled then
    return false
  end
end
for _, bound in ipairs(request.bounds) do
  if not is_within(bound) then return false end
end
if #request.keys > 0 or #request.ended.keys > 0 or #request.jobs == 0 then
  allow_when_full()
else
  call('SETRANGE', P .. 'nothing', 0, '')  -- A full Redis refuses this, and it makes no key.
end
write_values(request.values)
local taken = {}
for i, wanted in ipairs(request.takes) do taken[i] = take(wanted) end
for _, new in ipairs(request.locks) do
  if holds(new.key, new.token) then
    local job = load(new.key)
    job.ties = new.locks
    save(job)
  end
end
local dropped = finish(request.ended)
push(request.jobs)
cancel(request.cancel)
for _, one in ipairs(request.increments) do increment(one) end
for _, one in ipairs(request.adjustments) do adjust(one[1], read_window(one[1]), one[2], one[3]) end
for name, keys in pairs(request.frees) do free(name, keys) end
for _, one in ipairs(request.wakes) do wake(one.wait_queue, one.queue, one.jobs, one.delay) end
return reply({taken, dropped})

-- name: peek_wait_queue
-- uses: lists
local since = call('ZRANGE', wait_queue_key(request.wait_queue, request.queue), 0, request.limit - 1)
for i, member in ipairs(since) do
  local job = load(key_of(member))
  since[i] = job.available_at or job.created_at
end
return since

-- name: claim_wait_queue
-- uses: lists claims push
allow_when_full()
local list, keys = wait_queue_key(request.wait_queue, request.queue), {}
local members = call('ZRANGEBYLEX', list, '-', '+', 'LIMIT', 0, request.limit)
for i, member in ipairs(members) do keys[i] = key_of(member) end
-- As leave does, for all at once and with no need to read them.
leave_wait_queue(request.wait_queue, request.queue, members)
for _, kind in ipairs({'ready:', 'blocked:', 'due:'}) do
  each_slice(members, 'ZREM', P .. kind .. request.queue)
end
each_slice(keys, 'SREM', P .. 'cancelled:' .. request.queue)
start_claims(keys, request.token, request.lease)
wake(request.wait_queue, request.queue, 1, 0)
return reply(records(keys))

-- name: blocked_heads
-- Returns the next cursor, and the fields of the blocked jobs that are first in their wait queue.
allow_when_full()
local index, prefix = P .. 'wait_queues', P .. 'line:'

local function any_blocked()
  for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
    if call('EXISTS', P .. 'blocked:' .. queue) == 1 then return true end
  end
end

-- Schema 1 processes do not add their wait queues to the index, so each pass searches a further
-- slice of the database's keys for them.
if not request.cursor and any_blocked() then
  local position = call('GET', P .. 'wait_queues_scan') or '0'
  local found = call('SCAN', position, 'MATCH', request.pattern, 'COUNT', request.scan_keys)
  call('SET', P .. 'wait_queues_scan', found[1])
  for _, key in ipairs(found[2]) do call('ZADD', index, '0', string.sub(key, #prefix + 1)) end
end
local start, heads = request.cursor and '(' .. request.cursor or '-', {}
local names = call('ZRANGEBYLEX', index, start, '+', 'LIMIT', 0, request.limit + 1)
for i = 1, math.min(#names, request.limit) do
  local first = call('ZRANGE', prefix .. names[i], 0, 0)[1]
  if first then
    local fields = call('HGET', P .. 'jobs', key_of(first))
    if cjson.decode(fields).state == 'blocked' then heads[#heads + 1] = fields end
  else
    call('ZREM', index, names[i])
  end
end
return {#names > request.limit and names[request.limit], heads}
